"""Errors that an operator reads: what happened, where, and what to do."""


class ProxyError(Exception):
    """A failure that is reported as a message and a hint, never as a traceback."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint


class StoreError(ProxyError):
    """The store could not be read or written. Nothing is known to be wrong with the log."""


class Tampered(ProxyError):
    """The log is not what was signed. `index` is the first bad record, where one can be named."""

    def __init__(self, message: str, index: int | None = None, hint: str | None = None) -> None:
        super().__init__(message if index is None else f"record {index}: {message}", hint)
        self.index = index
