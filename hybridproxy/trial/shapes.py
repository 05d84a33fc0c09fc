"""The SELECTs that have read a table, from the query logs: one of each shape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.query_log import THROUGH_US
from hybridproxy.clickhouse.servers import SERVER_NAME
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.router.original import ORIGINAL_IN_LOG
from hybridproxy.sql.mentions import mentions
from hybridproxy.sql.quote import literal
from hybridproxy.trial.real_table import RealTable

_SHAPES_OF_A_SERVER = 2000
_ACCOUNTS_LISTED = 10
_CUT_AT = "toUInt64OrDefault(Settings['log_queries_cut_to_length'], toUInt64(100000))"
_IS_SIDE_QUERY = "match(query_id, '-[0-9a-f]{8}$')"  # its id is the caller's, with such an end


@dataclass(frozen=True)
class Shape:
    """The queries that differ only in their literals. The example is one that read old rows, if
    any did, and of those the one that read the most."""

    runs: int
    accounts: frozenset[str]
    weight: int  # of the example, by that order
    text: str  # ClickHouse logs it with its parameters filled in
    database: str
    settings: Mapping[str, str]
    query_id: str
    is_whole: bool  # the log has neither cut it short, nor hidden a part

    def joined(self, other: Shape) -> Shape:
        return replace(
            max(self, other, key=lambda each: each.weight),
            runs=self.runs + other.runs,
            accounts=self.accounts | other.accounts,
        )


@dataclass(frozen=True)
class Logged:
    shapes: list[Shape]  # the most frequent first
    rewritten: int  # runs of which the log has only the proxy's rewrite


async def read_shapes(real: RealTable, since: float, settings: Mapping[str, str]) -> Logged:
    pair = real.pair
    select = _select(real, since)
    questions = [(replica, select) for replica in pair.replicas.awake]
    if pair.source.topology.cluster:
        questions.append((pair.clickhouse, pair.source.topology.on_every_server(select)))
    by_server: dict[tuple[str, str], Shape] = {}  # a replica may also be a server of the cluster
    for replica, question in questions:
        try:
            rows = await replica.rows(question, {**EXACT, **QUIET, **settings})
        except ClickHouseError as error:
            raise HybridError(
                f"A trial takes its queries from system.query_log, which cannot be read through "
                f"{replica.url}: {brief(error)}."
            ) from None
        for server, key, runs, accounts, example, has_read_it in rows:
            shape = Shape(runs, frozenset(accounts), *example)
            if has_read_it or any(mentions(shape.text, n, shape.database) for n in real.names):
                by_server[server, key] = shape
    shapes: dict[str, Shape] = {}
    for (_, key), shape in by_server.items():
        shapes[key] = shapes[key].joined(shape) if key in shapes else shape
    signs = ["_hp_", *(view.name for view in _segment_views(real))]
    own = [shape for shape in shapes.values() if not any(sign in shape.text for sign in signs)]
    own.sort(key=lambda shape: (-shape.runs, shape.text))
    return Logged(own, sum(each.runs for each in shapes.values()) - sum(each.runs for each in own))


def _segment_views(real: RealTable) -> list[TableName]:
    """How the names start that only a rewritten query has."""
    return [segment.view for segment in real.pair.definition.segments if not segment.direct]


def _select(real: RealTable, since: float) -> str:
    name, local = real.pair.definition.name, real.pair.source.local
    names = ", ".join(literal(str(each)) for each in sorted(real.names))
    old = ", ".join(literal(f"{local}.{partition}") for partition in real.old_partitions)
    is_ours = " OR ".join(f"startsWith(each, {literal(str(v))})" for v in _segment_views(real))
    reads_ours = f"arrayExists(each -> {is_ours}, plain_tables)"
    # The log lists no table where remembered results stand in for the lake, or behind a function.
    may_read_it = (
        f"position(original, {literal(name.name)}) > 0 OR has(used_table_functions, 'merge') "
        f"OR (notEmpty(used_table_functions) AND position(query, {literal(real.name.name)}) > 0)"
    )
    entries = (
        f"SELECT {_plain('tables')} AS plain_tables, "
        f"if({THROUGH_US}, {ORIGINAL_IN_LOG}, '') AS original, "
        "if(original = '', query, original) AS text, "
        f"original != '' OR length(query) < {_CUT_AT} AS is_uncut, "
        f"hasAny({_plain('partitions')}, [{old}]) OR {reads_ours} AS reads_old_rows, "
        "bitShiftLeft(toUInt64(reads_old_rows), 62) + read_rows AS weight, "
        f"hasAny(plain_tables, [{names}]) OR {reads_ours} AS reads_it, "
        "current_database, Settings, query_id, user, event_time_microseconds AS at "
        "FROM system.query_log "
        f"WHERE event_date >= toDate({int(since)}) - 1 AND event_time >= toDateTime({int(since)}) "
        "AND type = 'QueryFinish' AND query_kind = 'Select' AND is_initial_query "
        "AND http_user_agent != 'hybridproxy' "
        f"AND (reads_it OR {may_read_it}) "
        f"AND NOT ({THROUGH_US} AND original = '' AND {_IS_SIDE_QUERY})"
    )
    is_whole = "is_uncut AND position(text, '[HIDDEN]') = 0"
    example = f"(weight, text, current_database, Settings, query_id, toBool({is_whole}))"
    return (
        f"SELECT {SERVER_NAME} AS server, toString(normalizedQueryHash(text)) AS shape, "
        f"count() AS runs, groupUniqArray({_ACCOUNTS_LISTED})(user) AS accounts, "
        f"argMax({example}, (weight, at)) AS example, max(reads_it) AS has_read_it "
        f"FROM ({entries}) GROUP BY shape ORDER BY runs DESC LIMIT {_SHAPES_OF_A_SERVER}"
    )


def _plain(names: str) -> str:
    """The log puts a name in backticks where it needs them."""
    return f"arrayMap(each -> replaceAll(each, '`', ''), {names})"
