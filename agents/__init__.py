"""A PPO trainer on Lightning Fabric that uses the evaluator. Only the `train` and `demo` commands import it."""
