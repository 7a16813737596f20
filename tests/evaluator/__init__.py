"""Tests of `evaluator`."""
