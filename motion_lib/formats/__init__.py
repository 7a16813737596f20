"""One module per clip format.

Each has `read(path, options) -> list[Recording]`, which reports what the file holds and raises `InputError` without
the path. Proving conventions and checking values are left to `motion_lib.conventions`, the same for every format.
"""
