"""A rollup holds the groups that an aggregating projection of the hot table would have."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.topology import TableEngine
from hybridproxy.model import Column
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.rewrite.aggregates import PLAIN_MERGES
from hybridproxy.sql.engines import merging_mode
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.parser import parse_query
from hybridproxy.sql.tree import Alias, Call, Name, Node, bare, walk
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.ddl.marks import Recipe
from hybridproxy.tables.ddl.views import column_list

_STATES_IN_A_GRANULE = 256


def has_rollups(hot: TableEngine) -> bool:
    """False spares a mover all further questions."""
    return bool(hot.projections) and not merging_mode(hot.engine)


def rollups_of(hot: TableEngine, functions: Functions) -> Iterator[Rollup]:
    for name, query in hot.projections.items():
        if recipe := _recipe(name, query, functions):
            yield Rollup(recipe)


@dataclass(frozen=True)
class Rollup:
    recipe: Recipe

    @property
    def settings(self) -> Mapping[str, str]:
        return {}

    def select(self, origin: str, rows: str) -> str:
        keys = {f"_hp_k{at}": key for at, key in enumerate(self.recipe.keys)}
        values = {f"_hp_a{at}": _state(each) for at, each in enumerate(self.recipe.aggregates)}
        items = ", ".join(f"{sql} AS {name}" for name, sql in (keys | values).items())
        grouped = ", ".join([*keys, "_hp_path", "_hp_whole"])
        return f"SELECT {origin}, {items} {rows} GROUP BY {grouped}"

    def structure(self, columns: Sequence[Column]) -> str:
        """It is sorted by the keys that are names, so a filter on one skips the others' states."""
        kinds = {c.name: parse_type(c.type) for c in columns if c.name.startswith("_hp_k")}
        names = [n for n, kind in kinds.items() if kind.plain.name == "String" or kind.is_enum]
        has_states = any(_state(each) != each for each in self.recipe.aggregates)
        # A compact part would read each of its small granules on its own.
        return (
            f"({column_list(columns, {})}) ENGINE = MergeTree ORDER BY tuple({', '.join(names)}) "
            "SETTINGS min_bytes_for_wide_part = 0, "
            f"index_granularity = {_STATES_IN_A_GRANULE if has_states else 8192}"
        )

    def is_part_of(self, other: Recipe) -> bool:
        return other == self.recipe


def _recipe(name: str, query: str, functions: Functions) -> Recipe | None:
    """None unless the projection's query aggregates all rows."""
    try:
        select = parse_query(query).only_select()
    except SqlError:
        return None
    if not select or select.where:
        return None
    aliases: dict[tuple[str, ...], Node] = {
        (item.name,): item.value for item in select.items if isinstance(item, Alias)
    }
    keys = [
        aliases.get(key.parts, key) if isinstance(key, Name) else key for key in select.group_by
    ]
    calls = [
        node
        for item in select.items
        for node in walk(item)
        if isinstance(node, Call) and not node.operator and functions.aggregate(node.name)
        if not node.distinct and not node.filter and "Distinct" not in node.name
    ]
    if not keys and not calls:
        return None

    def text(node: Node) -> str:
        node = bare(node)
        return query[node.start : node.end]

    aggregates = tuple(dict.fromkeys(["count()", *map(text, calls)]))
    return Recipe(kind="rollup", name=name, keys=tuple(map(text, keys)), aggregates=aggregates)


def _state(aggregate: str) -> str:
    name, bracket, rest = aggregate.partition("(")
    return aggregate if name in PLAIN_MERGES else f"{name}State{bracket}{rest}"
