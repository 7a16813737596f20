"""The wire formats, clients and request handlers of served policies."""

from motion_lib.errors import InputError


class ProtocolError(InputError):
    """A message is malformed or not allowed. A server answers such a request with the HTTP `status`."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
