"""The words of a refusal: what was refused, why, and what to do in its place."""

from __future__ import annotations

import shlex

from hybridproxy.model import HybridTable
from hybridproxy.planner.plan import QueryError
from hybridproxy.sql.commands import Command


class RefusedError(Exception):
    def __init__(self, error: QueryError) -> None:
        self.error = error


def refusal(command: Command, why: str, instead: str) -> QueryError:
    words = command.kind.replace("ALTER ", "ALTER TABLE ... ") if command.table else command.kind
    return QueryError("NOT_IMPLEMENTED", f"{words} is refused: {why}. {instead}\nNothing was done")


def cold_rows(table: HybridTable) -> str:
    return f"rows of {table.name} that have left the hot table, which {table.view} shows"


def command_line(verb: str, table: HybridTable, *arguments: str) -> str:
    return shlex.join(["hybridproxy", verb, str(table.name), *arguments])


def move_back(table: HybridTable) -> str:
    return f"move the rows back first. This says how: {command_line('remove', table, '--dry-run')}"


def stop_tiering(table: HybridTable) -> str:
    how = command_line("remove", table, "--dry-run")
    return f"Move the rows back and stop tiering the table first. This says how: {how}"
