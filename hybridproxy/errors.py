"""Errors that are meant for people."""

import shlex


class HybridError(Exception):
    """Says where, what, and what to do. Commands print it without a traceback."""


class UnmovableError(HybridError):
    """Nothing has been written."""

    def __init__(self, table: object, reason: str) -> None:
        super().__init__(f"The rows of {table} cannot be moved: {reason}.")


def command_line(verb: str, table: object, *arguments: str) -> str:
    """A command for a message to advise, quoted for a shell."""
    return shlex.join(["hybridproxy", verb, str(table), *arguments])
