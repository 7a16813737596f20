"""PPO on Lightning Fabric: a user of the evaluator. Only the `train` and `demo` commands import it."""
