"""Evaluation for trainers that are not ours: inside an rsl_rl runner, or beside any run that saves checkpoints."""
