"""Robots: an MJCF model, and a description that says which of its bodies play which part."""
