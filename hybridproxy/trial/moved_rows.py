"""Read back the lake's copy of the rows that wait for a trim, whether a query reads them or not."""

from __future__ import annotations

from hybridproxy.clickhouse.errors import (
    NOT_ABOUT_THE_STATEMENT,
    ClickHouseError,
    error_name,
)
from hybridproxy.errors import command_line
from hybridproxy.model import Checksum
from hybridproxy.mover.damage import DamagedFilesError, from_storage, naming_damage
from hybridproxy.mover.ranges.records import review
from hybridproxy.tables.handover import mirrored
from hybridproxy.tables.validate.checksum import checksums
from hybridproxy.trial.findings import Outcome
from hybridproxy.trial.real_table import RealTable

_LISTED = 5


async def judge_moved_rows(real: RealTable) -> tuple[Outcome, str]:
    """With a note for people, unless they are equal."""
    name = real.pair.definition.name
    try:
        async with naming_damage(real.pair):
            if conflicts := (await review(real.pair)).conflicts:
                which = _partitions([conflict.range.id for conflict in conflicts])
                return (
                    "different",
                    f"There is a conflict in {which}. See: {command_line('resolve', name)}",
                )
            unequal = await _unlike_their_records(real)
    except DamagedFilesError as error:
        return "different", str(error)
    except ClickHouseError as error:
        outcome: Outcome = "not compared" if error.code in NOT_ABOUT_THE_STATEMENT else "different"
        return outcome, f"Reading them back fails with {error_name(str(error), error.code)}."
    if unequal:
        return "different", f"The lake's rows in {_partitions(unequal)} are not those that moved."
    return "equal", ""


async def _unlike_their_records(real: RealTable) -> list[str]:
    """A record has the count and checksum of the hot rows at their export, so no insert matters."""
    pair, source = real.pair, real.pair.source
    records = {name: each for name, each in pair.ledger.ranges.items() if not each.discarded}
    ranges = [one for one in real.ranges if one.id in records]
    if not ranges:
        return []
    comparison = await from_storage(pair)
    rows = f"{comparison.cold(ranges)} AND {mirrored(records, source.range_id)}"
    found = await checksums(
        comparison.clickhouse, source.hash, rows, source.range_id, real.settings
    )
    unequal = []
    for one in ranges:
        record, mirror = records[one.id], found.get(one.id, Checksum())
        has_other_columns = record.columns != source.hashed_columns
        if mirror == record.held or (has_other_columns and mirror.rows == record.rows):
            continue
        # Beside trimmed rows, a late one may have been merged or compacted out of its own file.
        if not record.already_cold or not record.files or await comparison.lacking_rows(one):
            unequal.append(one.id)
    return unequal


def _partitions(names: list[str]) -> str:
    if len(names) == 1:
        return f"partition {names[0]}"
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return f"partitions {', '.join(names[:_LISTED])}{more}"
