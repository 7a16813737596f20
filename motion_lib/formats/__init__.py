"""One module per clip format. Each has `read(path, options) -> Clip` and raises `InputError` without the path."""
