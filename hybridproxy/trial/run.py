"""A whole trial: observe the table, replay its queries within the limits, and sum up."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hybridproxy.clickhouse.client import ClickHouse, connect
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.config.schema import Config
from hybridproxy.errors import HybridError, command_line
from hybridproxy.model import TableName
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.run import mover_run, published
from hybridproxy.planner import functions
from hybridproxy.router.rights import is_closed
from hybridproxy.router.router import Router
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.mask import mask_literals
from hybridproxy.sql.statements import only_reads, read_statement
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.dependents import dependents_of, read_readers
from hybridproxy.trial import wording
from hybridproxy.trial.advice import advice_for
from hybridproxy.trial.findings import Findings, MovedRows, QueryFinding
from hybridproxy.trial.judge import Judge, Round, Surroundings
from hybridproxy.trial.losers import losing_access, round_the_proxy
from hybridproxy.trial.moved_rows import judge_moved_rows
from hybridproxy.trial.real_table import RealTable
from hybridproxy.trial.registry import ReadOnlyRegistry
from hybridproxy.trial.replay import TIMED_OUT, Query, Replay
from hybridproxy.trial.shapes import Shape, read_shapes

OUT_OF_TIME = "The time was up."
_DAY = 86400
# A read-only query can still reach other hosts, run a program or count a sequence up.
_ACTS_OUTSIDE = (
    "SELECT name FROM system.table_functions WHERE NOT match(name, '^(numbers|zeros|values|view"
    "|merge|cluster|generate_?[sS]eries|generateRandom|null|format|dictionary)') UNION ALL "
    "SELECT name FROM system.functions WHERE toString(origin) NOT IN ('System', 'SQLUserDefined') "
    "OR match(name, '^(generateSerialID|ai[A-Z].*)$')"
)


@dataclass(frozen=True)
class Limits:
    seconds: float  # for the replays and the reading of the moved rows
    query_seconds: float
    threads: int | None  # by default, half of what the server would take
    shapes: int
    days: int


async def trial(
    path: Path, config: Config, name: TableName, limits: Limits, progress: Progress
) -> Findings:
    async with contextlib.AsyncExitStack() as stack:
        registry = ReadOnlyRegistry(path, config)
        stack.push_async_callback(registry.close)
        deployment = registry.deployment
        definition = await published(deployment, name)
        if not any(segment.iceberg for segment in definition.segments):
            raise HybridError(f"{name} has no segment with `iceberg:`, so no row of it can move.")
        run = await stack.enter_async_context(mover_run(deployment, name, progress, dry_run=True))
        await _require_current(deployment.clickhouse, definition, run.definition)
        load = {
            "max_threads": str(limits.threads or await _half_the_threads(deployment.clickhouse))
        }
        real = await RealTable.among(run.pairs, load)

        progress.step("Reading the query log")
        readers, accounts = await round_the_proxy(real), await losing_access(real)
        since = (definition.changed_at or await deployment.clickhouse.clock()) - limits.days * _DAY
        logged = await read_shapes(real, since, load)
        shapes = logged.shapes[: limits.shapes]

        await stack.enter_async_context(registry.watching())
        url = next(filter(registry.serves, config.upstream.urls), config.upstream.url)
        server = await stack.enter_async_context(connect(config.upstream, url))
        router = Router(registry)
        stack.push_async_callback(router.close)
        replay = Replay(server, router, {**load, "max_execution_time": f"{limits.query_seconds:g}"})
        replays = _Replays(real, replay, await _surroundings(server, registry, real), shapes)
        moved = MovedRows(
            real.rows, len(real.ranges), real.rows * real.pair.source.stored_row_bytes
        )
        moved.note = OUT_OF_TIME
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limits.seconds):
                await replays.run(server, progress)
                progress.step("Reading the moved rows back from the lake")
                moved.outcome, moved.note = await judge_moved_rows(real)
        await replays.count_lake_bytes()
        notes = await _notes(real, definition, logged.rewritten)
        left_out = len(logged.shapes) - len(shapes)
        return Findings(
            str(name), since, replays.findings, left_out, moved, readers, accounts, notes
        )


class _Replays:
    """Each finding says that the time was up, until its query has been judged."""

    def __init__(
        self, real: RealTable, replay: Replay, around: Surroundings, shapes: Sequence[Shape]
    ) -> None:
        self._real, self._replay, self._around, self._shapes = real, replay, around, shapes
        self.findings = [
            QueryFinding(
                mask_literals(each.text),
                each.query_id,
                each.runs,
                sorted(each.accounts),
                note=OUT_OF_TIME,
            )
            for each in shapes
        ]
        self._first_runs: dict[str, QueryFinding] = {}  # by their tags

    async def run(self, server: ClickHouse, progress: Progress) -> None:
        outside = {name.lower() for [name] in await server.rows(_ACTS_OUTSIDE, QUIET)}
        # What a running proxy has long since learnt must not count as the first query's time.
        name = self._real.pair.definition.name
        nothing = Query(f"SELECT 1 FROM {name.sql} LIMIT 0", name.database, {})
        await self._replay.through_the_router(nothing)
        for number, (shape, finding) in enumerate(zip(self._shapes, self.findings, strict=True), 1):
            progress.step(f"Replaying query {number} of {len(self._shapes)}")
            try:
                if why_not := _why_not_to_run(shape, outside):
                    finding.note = why_not
                else:
                    await self._judge(shape, finding)
            except (SqlError, RecursionError):
                finding.note = "Its syntax is not understood."

    async def _judge(self, shape: Shape, finding: QueryFinding) -> None:
        text = wording.for_replay(shape.text, self._replay.own_settings)
        judgement = await Judge(shape, text, self._real, self._replay, self._around).decide()
        finding.outcome, finding.note = judgement.outcome, judgement.note
        if judgement.timed:
            self._note_times(finding, text, judgement.timed)

    def _note_times(self, finding: QueryFinding, text: str, timed: Round) -> None:
        first, *again = timed.proxy
        assert first.attempt
        definition = self._real.pair.definition
        finding.real_seconds = min(each.seconds for each in timed.real)
        finding.proxy_seconds, finding.timed_out = first.seconds, first.error == TIMED_OUT
        finding.repeated_seconds = again[0].seconds if again else None
        finding.plan = first.attempt.kind
        finding.segments = [each for table, each in first.attempt.read if table == definition.name]
        if finding.is_slower:
            known = self._around.functions
            finding.advice = advice_for(finding, text, first.attempt, definition, known)
        self._first_runs[first.tag] = finding

    async def count_lake_bytes(self) -> None:
        if self._first_runs:
            read = await self._replay.lake_bytes()
            for tag, finding in self._first_runs.items():
                finding.lake_bytes = read.get(tag)


def _why_not_to_run(shape: Shape, outside: set[str]) -> str:
    if not shape.is_whole:
        return "The log has cut its text short, or hidden a part."
    if not only_reads(shape.text) or read_statement(shape.text, {}).verb != "SELECT":
        return "It is not a plain SELECT."
    called = sorted(name for name in wording.called_names(shape.text) if name.lower() in outside)
    return f"It calls {called[0]}(), which may act outside ClickHouse." if called else ""


async def _require_current(server: ClickHouse, known: Definition, foreseen: Definition) -> None:
    """A proxy would first publish the table again, which a trial does not."""
    if known.columns != foreseen.columns or await is_closed(server, known):
        raise HybridError(
            f"The columns, grants or row policies of {known.name} have changed since it was "
            f"published. Start the proxy, or run: {command_line('maintain', known.name)}"
        )


async def _half_the_threads(server: ClickHouse) -> int:
    threads = await server.value("SELECT toString(getSetting('max_threads'))", QUIET)
    return max(1, int(re.sub(r"\D", "", threads) or 0) // 2)


async def _surroundings(
    server: ClickHouse, registry: ReadOnlyRegistry, real: RealTable
) -> Surroundings:
    readers = dependents_of(real.names, await read_readers(server))
    definitions = [registry.published(name)[0] for name in registry.tables]
    return Surroundings(
        functions.Functions(await server.rows(functions.QUESTION, QUIET)),
        views={name: reader.select for name, reader in readers.items() if reader.select},
        others={d.name: d.view for d in definitions if d.in_place and d.name not in real.names},
        merging={name for d in definitions if d.merging.mode for name in (d.name, *d.hot_tables)},
    )


async def _notes(real: RealTable, definition: Definition, rewritten: int) -> list[str]:
    pair, notes = real.pair, []
    assert pair.lake
    if real.lacks_rows:
        why = "was trimmed earlier" if pair.lake.ledger.has_trimmed else "never had all rows"
        notes.append(f"{real.name} {why}, so only the rows that it has can be compared.")
    pinned = definition.segment(pair.cold.name).metadata_location
    if (
        pinned
        and (await pair.commit(pinned)).snapshot.files != (await pair.commit()).snapshot.files
    ):
        notes.append(
            "The lake has a commit that the views do not read yet, so the queries did not see it. "
            "A running proxy follows it within seconds."
        )
    if rewritten:
        notes.append(
            f"Of {rewritten:,} further runs, the log has only what the proxy made of the query."
        )
    return notes
