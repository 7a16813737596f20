"""The evaluator: a queue of episodes, drained over an env's worlds and scored as they run."""
