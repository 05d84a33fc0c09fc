"""Keep a rollup of the lake for each aggregating projection of the hot table.

A rollup is a MergeTree table with the projection's groups for each data file. Files never change,
so the next one copies the groups of those that are still there and reads only the new ones.
"""

from __future__ import annotations

import json
from collections.abc import Iterator

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.settings import WRITING
from hybridproxy.iceberg.storage import in_files, spellings
from hybridproxy.model import Rollup, digest
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.planner import functions
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.rewrite.aggregates import PLAIN_MERGES
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.parser import parse_query
from hybridproxy.sql.quote import literal, negated
from hybridproxy.sql.tree import Alias, Call, Name, Node, bare, walk
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.ddl.lake import rollup_digests
from hybridproxy.tables.ddl.objects import MARK, Inventory
from hybridproxy.tables.fence.publish import guard_rollup

_STATES_IN_A_GRANULE = 256


async def refresh_rollups(pair: TierPair, progress: Progress) -> None:
    """A failure costs speed and nothing else, so it is only told of."""
    definition, cold, engine = pair.definition, pair.cold, pair.source.engine
    if not engine.projections or cold.access or pair.source.merging.mode or not pair.lake:
        return
    if not (commit := (await pair.commit()).named(pair.fields)).snapshot.files:
        return
    basis, covers = rollup_digests(definition, cold, commit)
    catalog = Functions(await pair.clickhouse.rows(functions.QUESTION))
    inventories = await pair.deployment.survey([definition.name])
    for rollup in _rollups(pair, catalog, covers):
        for replica in (r for r in pair.deployment.replicas.all if r.url in inventories):
            if rollup.table not in (inventory := inventories[replica.url]):
                progress.step(f"Rolling up {rollup.name}")
                paths = [file.path for file in commit.snapshot.files]
                try:
                    await _build(pair, replica, inventory, rollup, paths, basis, covers)
                except ClickHouseError as error:
                    progress.note(f"Warning: no rollup of {rollup.name}: {brief(error)}.")


def _rollups(pair: TierPair, catalog: Functions, covers: str) -> Iterator[Rollup]:
    for name, text in pair.source.engine.projections.items():
        try:
            select = parse_query(text).only_select()
        except SqlError:
            continue
        if not select or select.where:
            continue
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
            if isinstance(node, Call) and not node.operator and catalog.aggregate(node.name)
            if not node.distinct and not node.filter and "Distinct" not in node.name
        ]
        if keys or calls:
            keyed, aggregated = (
                [text[n.start : n.end] for n in map(bare, each)] for each in (keys, calls)
            )
            aggregates = tuple(dict.fromkeys(["count()", *aggregated]))
            suffix = digest(covers, keyed, aggregates)[:8]
            view = pair.cold.view
            yield Rollup(
                name, view._replace(name=f"{view.name}__rollup__{suffix}"), tuple(keyed), aggregates
            )


async def _build(
    pair: TierPair,
    replica: ClickHouse,
    inventory: Inventory,
    rollup: Rollup,
    paths: list[str],
    basis: str,
    covers: str,
) -> None:
    comparison, cold, owner = (
        await pair.comparison("1"),
        pair.cold_predicate,
        list(pair.definition.name),
    )
    what = {"name": rollup.name, "keys": list(rollup.keys), "aggregates": list(rollup.aggregates)}
    # A file that holds rows on both sides of the watermark gives other groups after each move.
    partial = sorted(await comparison.files_with(negated(cold), paths))
    earlier = next(
        (
            each
            for each in inventory.values()
            if (each.mark.get("owner"), each.mark.get("rollup"), each.mark.get("basis"))
            == (owner, what, basis)
        ),
        None,
    )
    kept: set[str] = set()
    if earlier:
        held = await replica.rows(
            f"SELECT DISTINCT _hp_path FROM {earlier.name.sql} WHERE _hp_whole"
        )
        listed = {path for [path] in held}
        kept = {path for path in paths if spellings(path) & listed} - set(partial)
    keys = [f"{key} AS _hp_k{at}" for at, key in enumerate(rollup.keys)]
    values = [f"{_state(each)} AS _hp_a{at}" for at, each in enumerate(rollup.aggregates)]
    grouped = ", ".join([*(f"_hp_k{at}" for at in range(len(keys))), "_hp_path", "_hp_whole"])
    select = (
        f"SELECT toLowCardinality(_path) AS _hp_path, NOT {in_files(partial, '_hp_path')} AS "
        "_hp_whole, "
        f"{', '.join([*keys, *values])} FROM {comparison.iceberg} "
        f"WHERE ({cold}) AND {in_files(set(paths) - kept)} GROUP BY {grouped}"
    )
    if earlier and kept:
        select += f" UNION ALL SELECT * FROM {earlier.name.sql} WHERE {in_files(kept, '_hp_path')}"
    mark = {"version": 1, "name": list(rollup.table), "owner": owner, "rollup": what}
    comment = MARK + json.dumps(
        {**mark, "segment": pair.cold.name, "basis": basis, "covers": covers}
    )
    # Read from the lake, times name a zone and no column is LowCardinality.
    items = ", ".join([*keys, *values])
    described = await pair.clickhouse.rows(
        f"DESCRIBE (SELECT {items} FROM {pair.source.table.sql} GROUP BY ALL)"
    )
    columns = ", ".join(f"{name} {kind}" for name, kind, *_ in described)
    await guard_rollup(replica, pair.definition, rollup.table)
    # OR REPLACE fills the table under another name first, so that none is ever seen half full.
    await replica.execute(
        f"CREATE OR REPLACE TABLE {rollup.table.sql} (_hp_path LowCardinality(String), "
        f"_hp_whole UInt8, {columns}) ENGINE = {_engine(described[: len(keys)], rollup)} "
        f"COMMENT {literal(comment)} AS {select}",
        {
            **WRITING,
            "allow_suspicious_low_cardinality_types": "1",
            "max_bytes_before_external_group_by": str(2**29),
        },
    )


def _engine(keys: list[list[str]], rollup: Rollup) -> str:
    """Names come before times, so that a filter on one skips the states of the others. A compact
    part would read each of its small granules on its own."""
    kinds = {name: parse_type(kind) for name, kind, *_ in keys}
    names = [n for n, kind in kinds.items() if kind.plain.name == "String" or kind.is_enum]
    has_states = any(_state(each) != each for each in rollup.aggregates)
    return (
        f"MergeTree ORDER BY tuple({', '.join(names)}) SETTINGS min_bytes_for_wide_part = 0, "
        f"index_granularity = {_STATES_IN_A_GRANULE if has_states else 8192}"
    )


def _state(aggregate: str) -> str:
    name, bracket, rest = aggregate.partition("(")
    return aggregate if name in PLAIN_MERGES else f"{name}State{bracket}{rest}"
