"""Build a lake's derived tables, of whatever kind, on every replica.

Each row of one names the data file that it came from. Files never change, so the next table copies
the rows of those that are still there, and reads only the new ones.
"""

from __future__ import annotations

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.replication import is_replicated_database
from hybridproxy.clickhouse.settings import WRITING
from hybridproxy.iceberg.storage import in_files, spellings
from hybridproxy.model import TableName
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.planner import functions
from hybridproxy.planner.functions import Functions
from hybridproxy.sql.quote import literal, negated
from hybridproxy.tables.ddl.marks import Mark, Recipe
from hybridproxy.tables.ddl.objects import Inventory
from hybridproxy.tables.ddl.views import column_list
from hybridproxy.tables.derived.current import mark_for, may_derive
from hybridproxy.tables.derived.kinds import KINDS
from hybridproxy.tables.fence.publish import guard_derived
from hybridproxy.tables.sources import describe

_SETTINGS = {
    **WRITING,
    "allow_suspicious_low_cardinality_types": "1",
    "max_bytes_before_external_group_by": str(2**29),
}


async def build_derived(pair: TierPair, progress: Progress) -> bool:
    """Build those that are missing, and tell whether there were any.

    A failure costs speed and nothing else, so it is only told of.
    """
    if not pair.lake or not may_derive(pair.cold):
        return False
    commit = (await pair.commit()).named(pair.fields)
    kinds = [kind for kind in KINDS.values() if kind.applies_to(pair.source.engine)]
    if not kinds or not commit.snapshot.files:
        return False
    if await is_replicated_database(pair.clickhouse, pair.definition.name):
        return False  # it would make the table on every replica, and fill it on one
    known = Functions(await pair.clickhouse.rows(functions.QUESTION))
    recipes = [recipe for kind in kinds for recipe in kind.recipes(pair.source.engine, known)]
    paths = [file.path for file in commit.snapshot.files]
    inventories = await pair.deployment.survey(pair.definition.name)
    has_built = False
    for recipe in recipes:
        mark = mark_for(pair.definition, pair.cold, commit, recipe)
        for replica in pair.replicas.all:
            inventory = inventories.get(replica.url)
            if inventory is None or mark.name in inventory:
                continue
            progress.step(f"Building the {recipe.kind} {recipe.name}")
            try:
                await _build(pair, replica, recipe, mark, paths, _predecessor(inventory, mark))
                has_built = True
            except ClickHouseError as error:
                progress.note(f"Warning: no {recipe.kind} of {recipe.name}: {brief(error)}.")
    return has_built


def _predecessor(inventory: Inventory, wanted: Mark) -> TableName | None:
    """A table in which each data file has given what it would give now."""
    for each in inventory.values():
        mark = each.mark
        is_alike = mark and (mark.recipe, mark.basis) == (wanted.recipe, wanted.basis)
        if mark and is_alike and mark.owner == wanted.owner:
            return mark.name
    return None


async def _build(
    pair: TierPair,
    replica: ClickHouse,
    recipe: Recipe,
    mark: Mark,
    paths: list[str],
    predecessor: TableName | None,
) -> None:
    kind, comparison, cold = KINDS[recipe.kind], await pair.comparison("1"), pair.cold_predicate
    # A file that holds rows on both sides of the watermark gives other rows after each move.
    partial = sorted(await comparison.files_with(negated(cold), paths))
    copied: set[str] = set()
    if predecessor:
        whole = f"SELECT DISTINCT _hp_path FROM {predecessor.sql} WHERE _hp_whole"
        listed = {path for [path] in await replica.rows(whole)}
        copied = {path for path in paths if spellings(path) & listed} - set(partial)

    items, keys = ", ".join(kind.items(recipe)), kind.grouped_by(recipe)
    select = (
        "SELECT toLowCardinality(_path) AS _hp_path, "
        f"NOT {in_files(partial, '_hp_path')} AS _hp_whole, {items} FROM {comparison.iceberg} "
        f"WHERE ({cold}) AND {in_files(set(paths) - copied)}"
    )
    # Read from the lake, times name a zone and no column is LowCardinality.
    typed = f"SELECT {items} FROM {pair.source.table.sql}"
    if keys is not None:
        select += f" GROUP BY {', '.join([*keys, '_hp_path', '_hp_whole'])}"
        typed += " GROUP BY ALL"
    if predecessor and copied:
        select += f" UNION ALL SELECT * FROM {predecessor.sql} WHERE {in_files(copied, '_hp_path')}"
    columns, _ = await describe(pair.clickhouse, f"({typed})")

    await guard_derived(replica, pair.definition, mark.name)
    # OR REPLACE fills the table under another name first, so that none is ever seen half full.
    await replica.execute(
        f"CREATE OR REPLACE TABLE {mark.name.sql} (_hp_path LowCardinality(String), "
        f"_hp_whole UInt8, {column_list(columns, {})}) ENGINE = {kind.engine(recipe, columns)} "
        f"AS ({select}) COMMENT {literal(mark.comment)}",
        _SETTINGS,
    )
