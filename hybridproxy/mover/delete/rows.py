"""Find the rows that satisfy a predicate, and delete them from the hot tables and from the lake."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.servers import Server, servers_of
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.storage import in_files
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import ColdRowsDeleted, CopiesRemoved
from hybridproxy.model import Checksum
from hybridproxy.mover.hot_table import HotTable, describe
from hybridproxy.mover.mutation import apply_to_parts, delete_where, wait_for_mutations
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.transfer import Batch
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.sql.quote import negated
from hybridproxy.tables.handover import mirrored

_FILES_AT_ONCE = 16


@dataclass
class Matches:
    rows: dict[str, int] = field(default_factory=dict)  # that each segment serves
    hot: list[HotTable] = field(default_factory=list)  # that store some, served or not
    files: int = 0


async def find_rows(run: MoverRun, predicate: str, *, masked: bool = False) -> Matches:
    """`masked` also looks among the hot rows that lightweight deletes have only hidden."""
    definition, clickhouse, found = run.definition, run.deployment.clickhouse, Matches()
    run.progress.step("Looking for the rows")
    for segment in definition.segments:
        served = definition.predicates()[segment.name]
        count = f"SELECT count() FROM {segment.relation.sql} WHERE {predicate}"
        stored = await clickhouse.value(
            count, {**EXACT, "apply_deleted_mask": str(int(not masked))}
        )
        found.rows[segment.name] = await clickhouse.value(f"{count} AND ({served})", EXACT)
        if stored and is_merge_tree(segment.engine):
            found.hot.append(await describe(clickhouse, segment.table, definition.columns, served))
        elif stored and not segment.iceberg:
            raise HybridError(
                f"Segment {segment.name} ({segment.label}) holds {stored:,} such rows, and "
                "hybridproxy cannot write to it. Nothing was deleted. Delete them there first."
            )
    for pair in run.with_lakes:
        found.files += len(await _files(pair, predicate))
    return found


async def try_on_servers(run: MoverRun, tables: Sequence[HotTable], predicate: str) -> None:
    """A mutation that fails blocks all later ones, so each server evaluates the predicate first."""
    for source in tables:
        select = f"SELECT toString(count()) FROM {source.local.sql} WHERE {predicate}"
        async with _servers(run, source) as servers:
            for server in servers:
                try:
                    await server.rows(select)
                except ClickHouseError as error:
                    raise HybridError(f"{server.name} refuses --where: {brief(error)}.") from None


async def delete_hot_rows(
    run: MoverRun, tables: Sequence[HotTable], predicate: str, *, masked: bool = False
) -> None:
    for source in tables:
        run.progress.step(f"Deleting from {source.table}")
        async with _servers(run, source) as servers:
            await delete_where(source, servers, predicate, run.progress)
            if masked:
                await apply_to_parts(source, servers, "DELETED MASK", run.progress)


async def wait_for_earlier_mutations(run: MoverRun) -> None:
    for pair in run.pairs:
        async with pair.servers() as servers:
            await wait_for_mutations(pair.source, servers, run.progress)


async def delete_cold_rows(run: MoverRun, predicate: str) -> None:
    """Rewrite each file that holds some. Its commit takes them out of the ledger's records too."""
    for pair in run.with_lakes:
        assert pair.lake
        if not await _files(pair, predicate):
            continue
        transfer = await run.transfer(pair)
        counts = await _files(pair, predicate)  # making the schema follow may have rewritten them
        paths = sorted(counts)
        run.progress.step(f"Deleting from {pair.lake.name}", sum(counts.values()))
        for start in range(0, len(paths), _FILES_AT_ONCE):
            some = in_files(paths[start : start + _FILES_AT_ONCE])
            async with transfer.batch("1") as batch:
                await _remove(run, batch, f"{some} AND {predicate}")
            run.progress.advance(batch.removed)


def _servers(run: MoverRun, source: HotTable) -> AbstractAsyncContextManager[list[Server]]:
    return servers_of(source.topology, run.deployment.clickhouse, run.deployment.config.upstream)


async def _files(pair: TierPair, predicate: str) -> dict[str, int]:
    assert pair.lake
    comparison = await pair.comparison("1")
    return await comparison.files_with(predicate, (await in_thread(pair.lake.contents)).data)


async def _remove(run: MoverRun, batch: Batch, doomed: str) -> None:
    notes = []
    for pair in (pair for pair in run.pairs if pair.lake is batch.transfer.lake):
        cold, everything = pair.cold_predicate, await pair.comparison("1")
        mirror = mirrored(pair.ledger.ranges, pair.source.range_id)
        notes.append(
            functools.partial(
                _note,
                pair,
                await everything.cold_checksums(f"{doomed} AND ({cold}) AND {mirror}"),
                await everything.cold_checksums(f"{doomed} AND ({cold})", checksum=False),
                await everything.cold_checksums(f"{doomed} AND {negated(cold)}", checksum=False),
            )
        )
    await batch.remove(doomed)

    def note_all() -> None:
        for note in notes:
            note()

    batch.note = note_all


def _note(
    pair: TierPair,
    mirror: Mapping[str, Checksum],
    served: Mapping[str, Checksum],
    unserved: Mapping[str, Checksum],
) -> None:
    ledger, columns = pair.ledger, pair.source.hashed_columns
    for name, rows in served.items():
        ledger.apply(ColdRowsDeleted(name, mirror.get(name, Checksum()), rows.rows, columns))
    for name, rows in unserved.items():
        ledger.apply(CopiesRemoved(name, rows.rows))
