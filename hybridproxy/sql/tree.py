"""The syntax tree. Every node knows its span, so a rewrite is spliced from the user's own text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hybridproxy.sql.budget import spend


@dataclass(slots=True, eq=False)
class Node:
    start: int
    end: int

    def children(self) -> Sequence[Node]:
        """In the order of the text."""
        return ()


@dataclass(slots=True, eq=False)
class Literal(Node):
    kind: str  # number, string, null, bool or list
    text: str


@dataclass(slots=True, eq=False)
class Parameter(Node):
    name: str
    type: str


@dataclass(slots=True, eq=False)
class Name(Node):
    parts: tuple[str, ...]


@dataclass(slots=True, eq=False)
class Star(Node):
    """`*`, `t.*` or `COLUMNS(...)`. Only the first two, with no transformer, are plain."""

    qualifier: tuple[str, ...] = ()
    plain: bool = True
    matcher_end: int = 0
    inner: list[Node] = field(default_factory=list)

    def children(self) -> Sequence[Node]:
        return self.inner


@dataclass(slots=True, eq=False)
class Call(Node):
    """A function, or an operator under the name of the function that it stands for."""

    name: str
    args: list[Node]
    operator: bool = False
    detail: str = ""  # what else tells two calls apart: a cast's type, an interval's unit
    keyword: tuple[int, int] | None = None  # of an IN that is not GLOBAL
    parameters: list[Node] = field(default_factory=list)
    distinct: bool = False
    filter: Node | None = None
    window: list[Node] | None = None

    def children(self) -> Sequence[Node]:
        if self.operator:
            return self.args
        condition = [self.filter] if self.filter else []
        return [*self.parameters, *self.args, *condition, *(self.window or ())]


@dataclass(slots=True, eq=False)
class Wrapper(Node):
    value: Node

    def children(self) -> Sequence[Node]:
        return (self.value,)


@dataclass(slots=True, eq=False)
class Parens(Wrapper):
    pass


@dataclass(slots=True, eq=False)
class Alias(Wrapper):
    name: str


@dataclass(slots=True, eq=False)
class Lambda(Wrapper):
    parameters: tuple[str, ...]


@dataclass(slots=True, eq=False)
class Subquery(Node):
    query: Query

    def children(self) -> Sequence[Node]:
        return (self.query,)


@dataclass(slots=True, eq=False)
class Cte(Node):
    name: str
    query: Query
    plain: bool = True  # no column list, not MATERIALIZED

    def children(self) -> Sequence[Node]:
        return (self.query,)


@dataclass(slots=True, eq=False)
class Join:
    start: int
    kind: str  # INNER, LEFT, RIGHT, FULL, CROSS, PASTE, or a comma
    words: frozenset[str] = frozenset()  # ALL, ANY, ASOF, SEMI, ANTI, GLOBAL, LOCAL, NATURAL
    keyword_end: int = 0  # of its first word
    on: Node | None = None
    using: list[Node] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Source(Node):
    """A table, table function or subquery in FROM. The span leaves the join's own words out."""

    table: Node
    alias: str = ""
    final: bool = False
    sample: tuple[str, str] | None = None  # ratio and offset
    join: Join | None = None

    def children(self) -> Sequence[Node]:
        if not self.join:
            return [self.table]
        if self.join.on:
            return [self.table, self.join.on]
        return [self.table, *self.join.using]


@dataclass(slots=True, eq=False)
class ArrayJoin(Node):
    items: list[Node]

    def children(self) -> Sequence[Node]:
        return self.items


@dataclass(slots=True, eq=False)
class Sort(Node):
    value: Node
    descending: bool
    fill: list[Node] | None

    def children(self) -> Sequence[Node]:
        return [self.value, *(self.fill or ())]


@dataclass(slots=True, eq=False)
class Limit:
    count: Node | None
    offset: Node | None = None
    ties: bool = False
    by: list[Node] = field(default_factory=list)

    def nodes(self) -> list[Node]:
        return [node for node in (self.count, self.offset, *self.by) if node]


@dataclass(slots=True, eq=False)
class Select(Node):
    withs: list[Node] = field(default_factory=list)
    recursive: bool = False
    select_at: int = 0
    distinct: bool = False
    distinct_on: list[Node] = field(default_factory=list)
    items: list[Node] = field(default_factory=list)
    sources: list[Source | ArrayJoin] = field(default_factory=list)
    from_end: int = 0
    prewhere: Node | None = None
    where: Node | None = None
    filters_end: int = 0  # where FROM, PREWHERE and WHERE have all ended
    group_by: list[Node] = field(default_factory=list)
    grouping: str = ""  # ROLLUP, CUBE or SETS
    totals: bool = False
    having: Node | None = None
    windows: list[Node] = field(default_factory=list)
    qualify: Node | None = None
    order_by: list[Sort] = field(default_factory=list)
    interpolate: list[Node] | None = None
    limit_by: Limit | None = None
    limit: Limit | None = None
    settings: dict[str, str] = field(default_factory=dict)  # name -> value, as written
    unusual: bool = False  # FROM stands first, or TOP is used

    def after_filters(self) -> list[Node]:
        """The expressions of the clauses that follow WHERE."""
        limits = [n for limit in (self.limit_by, self.limit) if limit for n in limit.nodes()]
        nodes = [*self.group_by, self.having, *self.windows, self.qualify, *self.order_by]
        return [node for node in (*nodes, *(self.interpolate or ()), *limits) if node]

    def children(self) -> Sequence[Node]:
        head = [*self.withs, *self.distinct_on, *self.items, *self.sources]
        filters = [node for node in (self.prewhere, self.where) if node]
        return [*head, *filters, *self.after_filters()]


@dataclass(slots=True, eq=False)
class Query(Node):
    """One SELECT, or several joined by set operators. Parentheses give a nested Query."""

    members: list[Select | Query]
    settings: dict[str, str] = field(default_factory=dict)  # those that follow the whole query
    format: str = ""

    def children(self) -> Sequence[Node]:
        return self.members

    def only_select(self) -> Select | None:
        if len(self.members) > 1:
            return None
        member = self.members[0]
        return member if isinstance(member, Select) else member.only_select()


def walk(node: Node, into_queries: bool = True) -> Iterator[Node]:
    """The node and all below it, parents first."""
    stack, steps = [node], 0
    while stack:
        steps += 1
        yield (current := stack.pop())
        if into_queries or not isinstance(current, Query):
            stack.extend(reversed(current.children()))
    spend(1 + steps // 8)


def bare(node: Node) -> Node:
    """Without parentheses and aliases."""
    while isinstance(node, Parens | Alias):
        node = node.value
    return node


def conjuncts(node: Node) -> list[Node]:
    """The operands of its outermost ANDs."""
    if isinstance(node, Parens):
        return conjuncts(node.value)
    if isinstance(node, Call) and node.name == "and":
        return [each for operand in node.args for each in conjuncts(operand)]
    return [node]
