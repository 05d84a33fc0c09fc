"""An expression with its names resolved: aliases are expanded and subqueries in FROM seen through.

SELECT d + 1 AS e FROM (SELECT day AS d FROM t) WHERE e > 5      e > 5  is  (day + 1) > 5
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

from hybridproxy.sql.budget import spend
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import Edits, Sql, concat
from hybridproxy.sql.tree import Name, Node

# Traits. An expression has those of all its parts. Plain integers, since enum.Flag is slow.
ROW = 1  # differs from row to row
AGGREGATE = 2
WINDOW = 4
CLOCK = 8  # constant within one query
LOOKUP = 16  # reads another table or a dictionary
EXPANDS = 32  # arrayJoin
FOREIGN = 64  # names something that is not the hybrid table's, such as a joined table's column
VOLATILE = 128  # depends on where, how often or in what order it is evaluated
OPAQUE = 256  # not understood
LOCAL = 512  # names the parameter of a lambda that lies outside it

NOT_CONSTANT = ROW | AGGREGATE | WINDOW | LOOKUP | FOREIGN | VOLATILE | OPAQUE | LOCAL


# A call's key holds its detail, DISTINCT, its number of parameters, and that it has no FILTER.
PLAIN_CALL = ("", False, 0, True)


@dataclass(slots=True, eq=False)
class ResolvedExpr:
    kind: Literal["column", "call", "aggregate", "leaf"]
    node: Node
    key: Hashable  # equal for expressions that mean the same
    traits: int = 0
    name: str = ""  # a function's canonical name, or a column's
    args: tuple[ResolvedExpr, ...] = ()  # one for each of the node's children
    size: int = 1
    owner: object = None  # of a column: the input that it comes from
    path: tuple[str, ...] = ()  # of a column: the subcolumn

    def walk(self) -> Iterator[ResolvedExpr]:
        spend(self.size // 8)
        stack = [self]
        while stack:
            yield (current := stack.pop())
            stack.extend(reversed(current.args))

    def shape(self) -> Hashable:
        """Like `key`, but equal for the same expression over any mention of the table."""
        if self.kind == "column":
            return self.name, self.path
        if self.kind == "leaf" or not isinstance(self.key, tuple):
            return self.key
        args = [arg.shape() for arg in self.args if arg.key != "*"]
        is_plain = self.key[1] == PLAIN_CALL
        return (self.name, *args) if is_plain else (self.key[:2], *args)

    def conjuncts(self) -> list[ResolvedExpr]:
        if self.kind == "call" and self.name == "and":
            return [part for arg in self.args for part in arg.conjuncts()]
        return [self]


def columns_in(*exprs: ResolvedExpr) -> set[str]:
    return {part.name for expr in exprs for part in expr.walk() if part.kind == "column"}


def render(expr: ResolvedExpr, edits: Edits, swap: Callable[[ResolvedExpr], str | None]) -> Sql:
    """The user's text for the expression, with whatever `swap` gives in place of a part."""
    if (swapped := swap(expr)) is not None:
        return swapped
    spend()
    parts = []
    for child, arg in zip(expr.node.children(), expr.args, strict=False):
        text = render(arg, edits, swap)
        stands_alone = arg.node is child or (arg.kind == "column" and isinstance(child, Name))
        parts.append((child.start, child.end, text if stands_alone else concat("(", text, ")")))
    return edits.splice(expr.node.start, expr.node.end, parts)


def qualified(expr: ResolvedExpr, edits: Edits, qualifier: str) -> Sql:
    """The expression with each column spelled out in full, so that no alias can capture it."""

    def column(part: ResolvedExpr) -> str | None:
        if part.kind != "column":
            return None
        return ".".join(map(identifier, (qualifier, part.name, *part.path)))

    return render(expr, edits, column)
