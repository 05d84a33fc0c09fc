"""Errors about one table, which know the key of the file that they concern."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

from hybridproxy.config.load import locate
from hybridproxy.config.schema import Config
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName

PROGRAM_VARIABLE = "HYBRIDPROXY_PROGRAM"  # the demo sets it
_COMMAND = re.compile(r"(?m)(: |^ +)hybridproxy \w+(?!.* --config ).*$")


class TableError(HybridError):
    """`keys` lead from the table's entry in the file to what is at fault."""

    def __init__(self, table: TableName, message: str, *keys: str | int) -> None:
        super().__init__(f"{table}: {message}")
        self.table, self.keys = table, keys


class ForeignObjectError(TableError):
    """A name that is needed belongs to something that hybridproxy did not create."""


class OvertakenError(TableError):
    def __init__(self, table: TableName) -> None:
        super().__init__(table, "another process has just changed it. Try again.")


def located(error: Exception, path: Path, config: Config) -> str:
    """The message, behind the file and line that it concerns."""
    if not isinstance(error, TableError):
        return ready_to_paste(str(error), path)
    line = locate(path, "tables", config.key_of(error.table), *error.keys)
    return f"{line}: {ready_to_paste(str(error), path)}"


def ready_to_paste(message: str, path: Path) -> str:
    """Give --config to each command that ends a line of the message."""
    if path == Path("hybrid.yaml"):
        return message
    return _COMMAND.sub(lambda found: f"{found[0]} --config {shlex.quote(str(path))}", message)


def with_program(message: str, program: str = "") -> str:
    """For a shell in which `hybridproxy` is not on the PATH."""
    program = program or os.environ.get(PROGRAM_VARIABLE, "hybridproxy")
    return re.sub(r"(?m)(: |^ *)hybridproxy(?= \w)", lambda found: found[1] + program, message)


def split_commands(message: str) -> list[tuple[str, str]]:
    """Its text in pieces, each with the command that it ends in, if any."""
    pieces = re.split(r"(?m)(?:(?<=:) |^ +)((?:hybridproxy|ALTER|GRANT) \w+.*)$", message)
    pairs = zip(pieces[::2], [*pieces[1::2], ""], strict=True)
    return [
        (text.strip(), with_program(command)) for text, command in pairs if text.strip() or command
    ]
