"""Adapters to trainers, LeRobot and policy servers."""
