"""`keep_local`: which columns and locators a lake gets on the servers' own disks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rich.filesize import decimal

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.config.tables import TablePolicies
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.iceberg.writer import bytes_by_field
from hybridproxy.model import TableName, digest
from hybridproxy.mover.maintain.shelf import Shelf
from hybridproxy.mover.pair import TierPair
from hybridproxy.tables.ddl.marks import Choice
from hybridproxy.tables.derived.choice import Candidate, choose, is_worth_a_change, share_covered
from hybridproxy.tables.derived.current import may_derive
from hybridproxy.tables.derived.demand import recent_demand
from hybridproxy.tables.derived.local_columns import LocalColumns, can_be_local, named_in
from hybridproxy.tables.derived.locators import RUN_ROWS, Locator, locators_of, row_bytes

_FEWEST_ROWS = 20_000  # fewer are read from the lake about as quickly
_LEAST_ROW_BYTES = 0.01  # even a constant has its marks
_ROUNDS = 3
# How much likelier than another column each is to be needed.
_WORTH_OF_TIME, _WORTH_OF_KEY, _WORTH_OF_LOCATOR, _WORTH_BESIDE_FILES = 4, 2, 2, 0.5
_IN_THE_FILES = ("minmax", "set")  # by their statistics and their dictionaries


def policies_of(pair: TierPair) -> TablePolicies:
    return pair.deployment.config.hybrid_tables.get(pair.definition.name) or TablePolicies()


def wants_local_tables(pair: TierPair, cold_rows: int) -> bool:
    policies = policies_of(pair)
    # A segment's settings may change what it gives, and say where it is to be read.
    if policies.local_budget.is_zero or pair.cold.settings:
        return False
    return cold_rows >= _FEWEST_ROWS or bool(policies.keep_local or policies.local_columns)


async def keep_local(shelf: Shelf) -> None:
    """Provide what fits into the budget, beside what the shelf keeps already.

    Sizes are only estimates until the tables are built. If they prove too large, fewer are kept.
    """
    pair, policies = shelf.pair, policies_of(shelf.pair)
    rows, spent = shelf.rows, shelf.kept_bytes
    last = shelf.last_choice
    if last and last.wish != _wish(policies):
        last = None
    freed = last.freed_row_bytes if last else await _freed_row_bytes(shelf)
    budget = policies.local_budget.of(freed * rows) - spent
    choice = await _choice(pair, last, freed, budget / rows)
    for _ in range(_ROUNDS):
        tables = await _provide(shelf, choice)
        if shelf.kept_bytes - spent <= budget:
            break
        measured = await _measured(shelf, tables, rows)
        for name in tables:
            shelf.give_up(name)
        demand = await recent_demand(pair.clickhouse, pair.definition)
        choice = _of(choice, choose(measured, budget / rows, policies.local_columns, demand))
    if lacking := [name for name in policies.local_columns if name not in choice.columns]:
        shelf.progress.note(
            f"Warning: of local_columns, {', '.join(lacking)} cannot be kept: it is no stored "
            "column of a plain type, or keep_local leaves no room for it."
        )


async def forecast(pair: TierPair, rows: int, freed_bytes: int) -> str:
    """What `keep_local` would take of the disk that these rows free. Empty if nothing."""
    files = (await pair.commit()).snapshot.files if pair.lake else ()
    all_rows = rows + sum(file.rows for file in files)
    if not rows or not may_derive(pair.cold) or not wants_local_tables(pair, all_rows):
        return ""
    policies, source = policies_of(pair), pair.source
    budget = policies.local_budget.of(freed_bytes / rows * all_rows / len(source.uuids)) / all_rows
    taken = min(int(budget * rows), freed_bytes)
    text = (
        f"Up to {decimal(taken)} of the freed disk would hold local columns, so at least "
        f"{decimal(freed_bytes - taken)} would be freed net."
    )
    listed = await pair.clickhouse.rows(
        "SELECT name, sum(bytes) / sum(rows) FROM ("
        + source.topology.on_every_shard(
            "SELECT name, data_compressed_bytes AS bytes, (SELECT total_rows FROM system.tables "
            f"WHERE {source.local.condition()}) AS rows FROM system.columns "
            f"WHERE {source.local.condition('table')}"
        )
        + ") GROUP BY name HAVING sum(bytes) > 0",
        EXACT,
    )
    demand = await recent_demand(pair.clickhouse, pair.definition)
    chosen = choose(_columns(pair, dict(listed)), budget, policies.local_columns, demand)
    share = share_covered([each.name for each in chosen], demand)
    if listed and share is not None:
        text += f" About {share:.0%} of last week's queries would then not read the lake."
    return text


def indexes_without_counterpart(pair: TierPair) -> list[str]:
    """Warnings, for `check`."""
    located = {each.name for each in _locators(pair)}
    return [
        f"Its skip index {index.name} ({index.type}) has no counterpart in the lake. A search by "
        "it reads those columns of all cold rows that its other filters leave."
        for index in pair.source.skip_indexes
        if index.name not in located and index.type.partition("(")[0] not in _IN_THE_FILES
    ]


def _wish(policies: TablePolicies) -> str:
    return digest(policies.local_budget, policies.local_columns)


async def _choice(pair: TierPair, last: Choice | None, freed: float, budget: float) -> Choice:
    """The last one stands until the next upkeep, and then too unless another does much better."""
    assert pair.lake
    policies, upkeep = policies_of(pair), pair.lake.ledger.last_upkeep or 0
    if last and last.upkeep == upkeep:
        return last
    now = await pair.clickhouse.clock()
    blank = Choice(wish=_wish(policies), made_at=now, upkeep=upkeep, freed_row_bytes=freed)
    demand = await recent_demand(pair.clickhouse, pair.definition)
    new = _of(blank, choose(await _estimated(pair), budget, policies.local_columns, demand))
    if last and not is_worth_a_change(last.columns, new.columns, demand):
        return last.model_copy(update={"made_at": now, "upkeep": upkeep})
    return new


def _of(choice: Choice, chosen: Sequence[Candidate]) -> Choice:
    columns = tuple(sorted(each.name for each in chosen if not each.is_locator))
    locators = tuple(sorted(each.name for each in chosen if each.is_locator))
    return choice.model_copy(update={"columns": columns, "locators": locators})


async def _provide(shelf: Shelf, choice: Choice) -> dict[TableName, Locator | LocalColumns]:
    pair, source = shelf.pair, shelf.pair.source
    wanted: list[Locator | LocalColumns] = []
    if names := tuple(column.name for column in source.columns if column.name in choice.columns):
        columns = pair.definition.columns
        wanted.append(
            LocalColumns(
                names, columns, source.sorting_key, source.skip_indexes, source.time_column
            )
        )
    wanted += [each for each in _locators(pair) if each.name in choice.locators]
    return {name: each for each in wanted if (name := await shelf.provide(each, choice))}


def _locators(pair: TierPair) -> list[Locator]:
    source = pair.source
    keys = [*source.sorting_key, pair.cold_predicate]
    columns = [column for column in source.columns if column.name not in _computed(pair)]
    return list(locators_of(source.skip_indexes, columns, keys))


def _computed(pair: TierPair) -> set[str]:
    """The columns that some cold rows compute at each read, so that no copy can be sure of them."""
    computed = pair.cold.computed_columns
    return {c.name for c in pair.source.columns if c.name in computed and c.default_expression}


async def _freed_row_bytes(shelf: Shelf) -> float:
    """What a row frees on one server. Each shard frees its own rows, but a copy holds them all."""
    pair, source = shelf.pair, shelf.pair.source
    parts = (
        "SELECT sum(bytes_on_disk) AS size, sum(rows) AS n FROM system.parts "
        f"WHERE active AND {source.local.condition('table')}"
    )
    shards = await pair.clickhouse.rows(source.topology.on_every_shard(parts), EXACT)
    size, rows = (sum(each) for each in zip(*shards, strict=True))
    files = shelf.commit.snapshot.files
    if rows < min(RUN_ROWS, sum(file.rows for file in files)):  # too few to tell
        size, rows = sum(file.size for file in files), sum(file.rows for file in files)
    return float(size / max(rows, 1) / len(shards))


async def _estimated(pair: TierPair) -> list[Candidate]:
    """A column takes about as much as it does in the lake's files."""
    assert pair.lake and pair.fields
    contents = await in_thread(pair.lake.contents)
    rows = sum(file.record_count for file in contents.data.values())
    by_field = bytes_by_field(pair.lake.table, contents.data.values())
    sizes = {name: by_field.get(each.id, 0) / rows for name, each in pair.fields.columns.items()}
    candidates, lake = _columns(pair, sizes), (await pair.comparison("1")).iceberg
    for locator in _locators(pair):
        terms = await pair.clickhouse.value(
            locator.sample(f"FROM {lake}"), {**EXACT, **locator.settings, "max_threads": "1"}
        )
        candidates.append(_locator(locator, row_bytes(terms)))
    return candidates


async def _measured(
    shelf: Shelf, tables: Mapping[TableName, Locator | LocalColumns], rows: int
) -> list[Candidate]:
    """What the tables hold, in the sizes that it has proved to take."""
    candidates = []
    for name, each in tables.items():
        total = shelf.bytes_of(name) / rows
        if isinstance(each, Locator):
            candidates.append(_locator(each, total))
            continue
        listed = await shelf.pair.clickhouse.rows(
            "SELECT name, data_compressed_bytes + 1 FROM system.columns "
            f"WHERE {name.condition('table')}",
            EXACT,
        )
        sizes = {column: size for column, size in listed if column in each.names}
        # Indexes and marks are shared out among the columns.
        shares = {column: total * size / sum(sizes.values()) for column, size in sizes.items()}
        candidates += _columns(shelf.pair, shares)
    return candidates


def _columns(pair: TierPair, sizes: Mapping[str, float]) -> list[Candidate]:
    source, computed = pair.source, _computed(pair)
    keys = " ".join([*source.sorting_key, source.merging.hidden])
    worth = dict.fromkeys(named_in(keys, source.columns), _WORTH_OF_KEY)
    worth |= dict.fromkeys(named_in(pair.cold_predicate, source.columns), _WORTH_OF_TIME)
    return [
        Candidate(c.name, max(sizes[c.name], _LEAST_ROW_BYTES), worth.get(c.name, 1))
        for c in source.columns
        if c.name in sizes and c.name not in computed and can_be_local(c)
    ]


def _locator(locator: Locator, size: float) -> Candidate:
    worth = _WORTH_BESIDE_FILES if locator.is_in_files else _WORTH_OF_LOCATOR
    return Candidate(locator.name, max(size, _LEAST_ROW_BYTES), worth, is_locator=True)
