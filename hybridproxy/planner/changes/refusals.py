"""The words of a refusal: what was refused, why, and what to do in its place."""

from __future__ import annotations

from hybridproxy.errors import command_line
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


def move_back(table: HybridTable) -> str:
    how = command_line("remove", table.name, "--dry-run")
    return f"move the rows back first. This says how: {how}"


def stop_tiering(table: HybridTable) -> str:
    how = command_line("remove", table.name, "--dry-run")
    return f"Move the rows back and stop tiering the table first. This says how: {how}"


def filled_in(advice: str, table: HybridTable) -> str:
    """For the `instead` of a rule."""
    names = dict.fromkeys([table.name, *table.hot_tables])
    return advice.format(view=table.view, tables=" and ".join(map(str, names)))
