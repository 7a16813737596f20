"""Reads clip files into reference frames. It needs no GPU, and imports torch only to open torch files."""
