"""Policy loaders. A policy is a torch module with a contract that says what it observes and what its actions mean."""
