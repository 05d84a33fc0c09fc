"""Delete the rows that satisfy a predicate from every segment.

The MergeTree tables go first, so that no move can export the rows again. Each file that holds some
is then rewritten, and its commit takes them out of the ledger's records too. The predicate itself
is stored nowhere, since it may name a person.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.servers import servers_of
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.storage import in_files
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.model import Checksum
from hybridproxy.mover.hot_table import HotTable, describe
from hybridproxy.mover.mutation import leaders, on_each, wait_for_mutations
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.transfer import Batch
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.mentions import mentions
from hybridproxy.sql.parser import parse_expression
from hybridproxy.sql.quote import among, identifier, literal, negated
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.tree import Call, Name, Parameter, Source, walk
from hybridproxy.statements.marks import ACCOUNTED, OWN_STATEMENT
from hybridproxy.tables.handover import mirrored

_FILES_AT_ONCE = 16
_VARYING = "^(rand|generate|rowNumber|blockNumber|hostName|serverUUID|shardNum|nowInBlock)"
_BY_THE_CLOCK = ("now", "now64", "today", "yesterday")


@dataclass
class DeleteOutcome:
    rows: dict[str, int] = field(default_factory=dict)  # that each segment served
    files: int = 0
    notes: list[str] = field(default_factory=list)


async def checked_predicate(run: MoverRun, text: str) -> str:
    """A predicate that means the same on every server, at any time, and in the lake."""
    definition, clickhouse = run.definition, run.deployment.clickhouse
    try:
        tree = parse_expression(text)
    except SqlError as error:
        raise HybridError(f"--where is not one expression: {error}.") from None
    edits, called = Edits(text), set()
    for node in walk(tree):
        if isinstance(node, Parameter):
            raise HybridError("--where has a query parameter. Write its value in.")
        if isinstance(node, Source) and isinstance(node.table, Name) and len(node.table.parts) == 1:
            raise HybridError(f"--where reads {node.table.parts[0]}. Write it with its database.")
        if isinstance(node, Call) and node.name.lower() in _BY_THE_CLOCK:
            call = text[node.start : node.end]
            [[value, kind]] = await clickhouse.rows(f"SELECT toString({call}), toTypeName({call})")
            edits.replace(node.start, node.end, f"CAST({literal(value)}, {literal(kind)})")
        elif isinstance(node, Call) and not node.operator:
            called.add(node.name)
    own = {definition.name, *definition.objects(), *definition.sources()}
    if named := next(
        (name for name in own if mentions(text, name, definition.name.database)), None
    ):
        raise HybridError(
            f"--where reads {named}, which the delete changes. List the values instead."
        )
    for [name] in await clickhouse.rows(
        f"SELECT name FROM system.functions WHERE {among('name', called)} "
        f"AND match(name, {literal(_VARYING)})"
    ):
        raise HybridError(f"--where calls {name}(), which would pick other rows in each segment.")
    predicate = f"({edits.splice(tree.start, tree.end)})"
    # Virtual columns, which only the hot table has, are left out of what it can name.
    names = ", ".join(identifier(column.name) for column in definition.columns)
    rows = f"(SELECT {names} FROM {definition.segments[0].table.sql} LIMIT 1)"
    try:
        await clickhouse.execute(f"SELECT count() FROM {rows} WHERE {predicate}", EXACT)
    except ClickHouseError as error:
        raise HybridError(f"ClickHouse refuses --where: {brief(error)}.") from None
    return predicate


async def delete_rows(run: MoverRun, predicate: str, *, masked: bool = False) -> DeleteOutcome:
    """`masked` also removes from the hot parts what lightweight deletes have only hidden."""
    definition, clickhouse, outcome = run.definition, run.deployment.clickhouse, DeleteOutcome()
    hot = []
    run.progress.step("Looking for the rows")
    for segment in definition.segments:
        served = definition.predicates()[segment.name]
        rows = f"FROM {segment.relation.sql} WHERE {predicate}"
        settings = {**EXACT, "apply_deleted_mask": str(int(not masked))}
        stored = await clickhouse.value(f"SELECT count() {rows}", settings)
        outcome.rows[segment.name] = await clickhouse.value(
            f"SELECT count() {rows} AND ({served})", EXACT
        )
        if stored and is_merge_tree(segment.engine):
            hot.append(await describe(clickhouse, segment.table, definition.columns, served))
        elif stored and not segment.iceberg:
            raise HybridError(
                f"Segment {segment.name} ({segment.label}) holds {stored:,} such rows, and "
                "hybridproxy cannot write to it. Nothing was deleted. Delete them there first."
            )
    files = {pair.cold.name: await _files(pair, predicate) for pair in run.with_lakes}
    outcome.files = sum(map(len, files.values()))
    if run.dry_run:
        return outcome
    for source in hot:
        await _mutate(run, source, predicate, masked, probe=True)
    for lake in (pair.lake for pair in run.with_lakes if pair.lake and (hot or outcome.files)):
        lake.ledger.deleting = True
        await in_thread(lake.save)
    for source in hot:
        run.progress.step(f"Deleting from {source.table}")
        await _mutate(run, source, predicate, masked, probe=False)
    for pair in run.with_lakes:
        assert pair.lake
        paths = sorted(files[pair.cold.name])
        transfer = await run.transfer(pair) if paths else None
        if transfer:  # making the schema follow may have rewritten the files
            paths = sorted(counts := await _files(pair, predicate))
            run.progress.step(f"Deleting from {pair.lake.name}", sum(counts.values()))
            for start in range(0, len(paths), _FILES_AT_ONCE):
                async with transfer.batch("1") as batch:
                    await _delete(
                        run,
                        batch,
                        f"{in_files(paths[start : start + _FILES_AT_ONCE])} AND {predicate}",
                    )
                run.progress.advance(batch.removed)
        pair.lake.ledger.deleting = False
    return outcome


async def _files(pair: TierPair, predicate: str) -> dict[str, int]:
    assert pair.lake
    comparison = await pair.comparison("1")
    return await comparison.files_with(predicate, (await in_thread(pair.lake.contents)).data)


async def _mutate(
    run: MoverRun, source: HotTable, predicate: str, masked: bool, probe: bool
) -> None:
    """`probe` only tries the predicate, since a failing mutation blocks all later ones."""
    upstream, table = run.deployment.config.upstream, source.local.sql
    async with servers_of(source.topology, run.deployment.clickhouse, upstream) as servers:
        if probe:
            for server in servers:
                try:
                    await server.rows(f"SELECT toString(count()) FROM {table} WHERE {predicate}")
                except ClickHouseError as error:
                    raise HybridError(f"{server.name} refuses --where: {brief(error)}.") from None
            return
        settings = {"allow_nondeterministic_mutations": "1", "max_query_size": str(2**24)}
        settings["log_comment"] = OWN_STATEMENT
        commands = [f"DELETE WHERE {predicate} AND {ACCOUNTED}"]
        if masked:
            commands.append("APPLY DELETED MASK")
        for command in commands:
            statement = f"ALTER TABLE {table} {command}"
            await on_each(leaders(source, servers), lambda s: s.execute(statement, settings))  # noqa: B023
        await wait_for_mutations(source, servers)


async def _delete(run: MoverRun, batch: Batch, doomed: str) -> None:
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
    ledger = pair.ledger
    for name, rows in served.items():
        ledger.vanished.pop(name, None)
        if record := ledger.ranges.get(name):
            record.add(-mirror.get(name, Checksum()), pair.source.hashed_columns)
            record.stored = max(record.stored - rows.rows, 0)
    for name, rows in unserved.items():
        if (copies := ledger.copies.pop(name, 0) - rows.rows) > 0:
            ledger.copies[name] = copies
