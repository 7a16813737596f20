"""Scores many checkpoints in many modes, on workers."""
