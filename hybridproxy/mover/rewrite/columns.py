"""Write into the lake the values that the views compute, so that other engines have them too."""

from __future__ import annotations

from hybridproxy.iceberg.threads import in_thread
from hybridproxy.mover.damage import naming_damage
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.run import MoverRun
from hybridproxy.sql.lexer import columns_in
from hybridproxy.sql.types import parse_type

_FILES_AT_ONCE = 16


async def files_lacking_values(pair: TierPair) -> list[str]:
    """Those from before a column was added, unless their rows' value of it is NULL anyway."""
    assert pair.lake
    if not pair.fields or not pair.lake.table.current_snapshot():
        return []
    lacking = (await pair.commit()).named(pair.fields).lacking
    paths, names = (await in_thread(pair.lake.contents)).data, set[str]()
    for column in pair.source.columns:
        if column.default_expression or not parse_type(column.type).nullable:
            if not pair.fields.columns[column.name].id:
                return sorted(paths)
            names.update(lacking.get(column.name, ()))
    return sorted(path for path in paths if path.rpartition("/")[2] in names)


async def unstored_columns(pair: TierPair) -> dict[str, set[str]]:
    """The columns that follow their DEFAULT in some files, which lack them, and those files.

    ClickHouse leaves such a column so in a part that it mutates.
    """
    if not pair.fields:
        return {}
    lacking, columns = (await pair.commit()).named(pair.fields).lacking, pair.source.columns
    inputs = {name for c in columns if c.hidden for name in columns_in(c.default_expression)}
    found = {}
    for column in columns:
        field = pair.fields.columns[column.name]
        is_fixed = field.filled or field.filled_types or column.name in inputs
        if column.default_kind == "DEFAULT" and column.name in lacking and not is_fixed:
            found[column.name] = set(lacking[column.name])
    return found


async def write_columns(run: MoverRun, pair: TierPair, most: int | None = None) -> bool:
    """Make the lake's schema follow, convert its values, and fill in those of new columns, in at
    `most` so many files. Tells whether it is all done."""
    transfer = await run.transfer(pair)
    lacking = await files_lacking_values(pair)
    chosen = lacking[:most]
    if chosen:
        run.progress.step(f"Writing new columns into {len(chosen):,} files of {transfer.lake.name}")
    for start in range(0, len(chosen), _FILES_AT_ONCE):
        async with naming_damage(pair), transfer.batch("1") as batch:
            for path in chosen[start : start + _FILES_AT_ONCE]:
                await batch.rewrite([path])
    return chosen == lacking
