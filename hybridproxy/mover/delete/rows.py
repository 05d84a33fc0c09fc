"""Find the rows that satisfy a predicate, and delete them from the hot tables and from the lake."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.servers import Server, servers_of
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.mover.hot_table import HotTable, describe
from hybridproxy.mover.mutation import apply_to_parts, delete_where, wait_for_mutations
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Step
from hybridproxy.mover.rewrite.alter import alter_cold_rows, files_to_alter, rehearse
from hybridproxy.mover.run import MoverRun
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.statements.work import Alteration


class ColdMatches(NamedTuple):
    pair: TierPair
    files: dict[str, int]  # of its lake, each with the number of rows


@dataclass
class Matches:
    rows: dict[str, int] = field(default_factory=dict)  # that each segment serves
    hot: list[HotTable] = field(default_factory=list)  # that store some, served or not
    cold: list[ColdMatches] = field(default_factory=list)

    @property
    def files(self) -> int:
        return sum(len(each.files) for each in self.cold)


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
    found.cold = await _cold_matches(run, predicate)
    return found


async def try_everywhere(run: MoverRun, found: Matches, predicate: str) -> None:
    """Before any row goes. A mutation that fails would also block all later ones."""
    for source in found.hot:
        select = f"SELECT toString(count()) FROM {source.local.sql} WHERE {predicate}"
        async with _servers(run, source) as servers:
            for server in servers:
                try:
                    await server.rows(select)
                except ClickHouseError as error:
                    raise HybridError(f"{server.name} refuses --where: {brief(error)}.") from None
    for pair, _ in found.cold:
        try:
            await rehearse(run, pair, Alteration.deleting(predicate))
        except ClickHouseError as error:
            raise HybridError(
                f"ClickHouse refuses the delete on a scratch table like {pair.source.local}: "
                f"{brief(error)}. Nothing was deleted."
            ) from None


def plan_hot_deletes(
    run: MoverRun, tables: Sequence[HotTable], predicate: str, *, masked: bool = False
) -> list[Step]:
    async def delete(source: HotTable) -> None:
        async with _servers(run, source) as servers:
            await delete_where(source, servers, predicate, run.progress)
            if masked:
                await apply_to_parts(source, servers, "DELETED MASK", run.progress)

    return [Step(f"Deleting from {source.table}", partial(delete, source)) for source in tables]


async def wait_for_earlier_mutations(run: MoverRun) -> None:
    for pair in run.pairs:
        async with pair.servers() as servers:
            await wait_for_mutations(pair.source, servers, run.progress)


async def delete_cold_rows(run: MoverRun, predicate: str) -> None:
    await run.take(plan_cold_deletes(run, await _cold_matches(run, predicate), predicate))


def plan_cold_deletes(run: MoverRun, lakes: Sequence[ColdMatches], predicate: str) -> list[Step]:
    steps = []
    for pair, files in lakes:
        assert pair.lake
        delete = partial(alter_cold_rows, run, pair, Alteration.deleting(predicate))
        text = f"Deleting from {len(files):,} files of {pair.lake.name}"
        steps.append(Step(text, delete, sum(files.values())))
    return steps


async def _cold_matches(run: MoverRun, predicate: str) -> list[ColdMatches]:
    found = []
    for pair in run.with_lakes:
        if files := await files_to_alter(pair, Alteration.deleting(predicate)):
            found.append(ColdMatches(pair, files))
    return found


def _servers(run: MoverRun, source: HotTable) -> AbstractAsyncContextManager[list[Server]]:
    replicas = run.deployment.replicas_of(run.definition.name)
    return servers_of(source.topology, replicas.answering, replicas.upstream)
