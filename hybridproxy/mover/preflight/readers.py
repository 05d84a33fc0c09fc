"""Who reads the hot table without the proxy, and so will lose its old rows to a trim."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import NamedTuple

from hybridproxy.clickhouse import query_log
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.mover.mutation import on_each
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.sql.quote import literal, readable
from hybridproxy.tables.dependents import dependents_of, read_readers
from hybridproxy.tables.witness.testimony import flush_log

_DAYS = 7
_TCP_INTERFACE = 1
# An operator looks at the table with the proxy's own account. What goes on for longer is a program.
_ONE_SITTING_SECONDS = 3600


class _Reads(NamedTuple):
    """What the query log shows of one account."""

    queries: int
    seconds: int  # from the first to the last
    are_native: bool  # some came by the native protocol


async def losing_history(
    pair: TierPair, partitions: Collection[str], progress: Progress
) -> list[str]:
    """A line for each reader that stops the first trim. The others are noted to `progress`.

    `partitions` are those that hold rows which will be trimmed.
    """
    replicas = pair.replicas.awake
    lines = [line for replica in replicas for line in await _objects(pair, replica)]
    await _flush_logs(pair)
    accounts: dict[str, _Reads] = {}
    for replica in replicas:
        try:
            found = await replica.rows(_reads_by_account(pair, partitions), EXACT)
        except ClickHouseError as error:
            progress.note(
                f"Warning: accounts that read {pair.source.table} without the proxy cannot be "
                f"named, since the query log cannot be read through {replica.url}: {brief(error)}."
            )
            continue
        for user, queries, seconds, are_native in found:
            known = accounts.get(user, _Reads(0, 0, False))
            accounts[user] = _Reads(
                max(known.queries, queries),
                max(known.seconds, seconds),
                known.are_native or bool(are_native),
            )
    for user, reads in sorted(accounts.items()):
        line = (
            f"account {readable(user)} read those rows, or counted the table's, without the "
            f"proxy, in {reads.queries:,} queries of the last {_DAYS} days"
        )
        if reads.are_native:
            line += _native_advice(pair)
        if user == pair.clickhouse.user and reads.seconds < _ONE_SITTING_SECONDS:
            progress.note(
                f"Warning: {line}. It is the proxy's own, and did so within one hour, so this "
                "does not stop a trim. After one, such queries miss the trimmed rows."
            )
        else:
            lines.append(line)
    return list(dict.fromkeys(lines))


def _native_advice(pair: TierPair) -> str:
    if address := pair.deployment.config.native_listen:
        return f", some by the native protocol, which the proxy serves on {address}"
    return ", some by the native protocol, which the proxy serves once the file has native_listen"


async def _objects(pair: TierPair, replica: ClickHouse) -> list[str]:
    """The views, dictionaries and the like on one server that read the hot table."""
    own = {pair.source.table, pair.source.local}
    readers = [reader for reader in await read_readers(replica) if reader.name not in own]
    lines = []
    for reader in dependents_of(own, readers).values():
        line = f"{reader.kind} {reader.name} reads {pair.source.table}"
        if pair.definition.in_place and reader.select:
            line += ", and sees all rows only through the proxy"
        lines.append(line)
    return lines


async def _flush_logs(pair: TierPair) -> None:
    await flush_log(pair.replicas.awake)
    if pair.source.topology.cluster:
        with contextlib.suppress(HybridError):  # a trim says by itself which it cannot reach
            async with pair.servers() as servers:
                await on_each(servers, query_log.flush)


def _reads_by_account(pair: TierPair, partitions: Collection[str]) -> str:
    """A query of the log of the server that runs it, and of those of the table's cluster."""
    source = pair.source
    tables = ", ".join(literal(str(name)) for name in (source.table, source.local))
    old = ", ".join(literal(f"{source.local}.{partition}") for partition in partitions)
    ours = literal(f"{source.local}.")
    # A count that is answered from the parts' metadata lists no partition, so it may be of any.
    by_projection = f"startsWith(p, {ours}) AND endsWith(p, '_count_projection')"
    trivial = (
        f"query_kind = 'Select' AND has(tables, {literal(str(source.local))}) AND read_rows > 0 "
        "AND has(used_aggregate_functions, 'count') "
        f"AND NOT arrayExists(p -> startsWith(p, {ours}), arrayConcat(partitions, projections))"
    )
    counted = f"arrayExists(p -> {by_projection}, projections) OR ({trivial})"
    entries = (
        f"SELECT initial_query_id, initial_user, event_time, "
        f"toUInt8(interface) = {_TCP_INTERFACE} AS is_native, "
        f"hasAny(partitions, [{old}]) OR {counted} AS reads_old_rows, "
        f"has(tables, {literal(str(pair.definition.view))}) AS reads_the_view "
        f"FROM system.query_log WHERE event_date >= today() - {_DAYS} AND type = 'QueryFinish' "
        f"AND query_kind IN ('Select', 'Insert', 'Create') AND hasAny(tables, [{tables}]) "
        f"AND NOT {query_log.THROUGH_US}"
    )
    if source.topology.cluster:
        entries += f" UNION ALL {source.topology.on_every_server(entries)}"
    queries = (
        f"SELECT initial_user, min(event_time) AS began, max(is_native) AS native "
        f"FROM ({entries}) "
        "GROUP BY initial_user, initial_query_id "
        "HAVING max(reads_old_rows) AND NOT max(reads_the_view)"
    )
    return (
        f"SELECT initial_user, count(), dateDiff('second', min(began), max(began)), max(native) "
        f"FROM ({queries}) GROUP BY initial_user"
    )
