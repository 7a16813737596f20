"""Configs, files and interrupts. Nothing here knows of robots."""
