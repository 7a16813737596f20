"""Policies: a torch module, and a contract that says what it observes and what its actions mean."""
