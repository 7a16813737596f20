"""Clip files in, reference frames out. Nothing here needs a GPU, and torch is imported only to open its files."""
