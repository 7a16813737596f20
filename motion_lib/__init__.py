"""Clip files in, reference frames out. Pure NumPy: nothing here needs a GPU."""
