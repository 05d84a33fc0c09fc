"""What the ledger cannot explain, with the choices that settle it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.ranges import RangeConflict
from hybridproxy.ledger.state import RangeRecord
from hybridproxy.mover.pair import TierPair
from hybridproxy.tables.column_identity import Identified
from hybridproxy.tables.ddl.lake import identified
from hybridproxy.tables.sources import went_back
from hybridproxy.tables.status.conflicts import by_cause
from hybridproxy.tables.status.model import Choice, Conflict

_EFFECTS = {
    "hot": "the hot rows replace their copies in the lake",
    "cold": "the lake stays as it is, and the next trim frees the hot rows",
    "both": "the hot rows that the lake lacks are added to it",
    "all": "every hot row is added to the lake, and equal rows count twice",
}


def at_stake(pair: TierPair, conflict: RangeConflict) -> RangeRecord:
    """Tells the lake's rows that the hot ones compete with."""
    whole = conflict.kind in ("restored", "interrupted")
    return RangeRecord() if whole else pair.ledger.ranges[conflict.range.id]


async def describe_conflicts(pair: TierPair, found: Sequence[RangeConflict]) -> list[Conflict]:
    described = []
    for conflict in found:
        comparison, one = await pair.comparison(), conflict.range
        cold = comparison.cold([one])
        mirror = comparison.mirror(one, at_stake(pair, conflict))
        against_all, against_mirror = [
            await comparison.difference(one, each) for each in (cold, mirror)
        ]
        hot, stored = [
            await comparison.total(each, False) for each in (comparison.hot([one]), cold)
        ]
        discarded = {
            "hot": against_mirror.only_cold.rows,
            "cold": against_all.only_hot.rows,
            "both": 0,
        }
        merging, record = pair.source.merging, pair.ledger.ranges.get(one.id, RangeRecord())
        if conflict.kind == "restored" and not merging.replaces and not record.rows:
            discarded["all"] = 0
        # Without its carried files, or a whole copy of its own, the mirror cannot be told apart.
        assert pair.lake
        lost = set(record.files) - (await in_thread(pair.lake.contents)).data.keys()
        if conflict.kind == "interrupted" or (lost and conflict.kind != "restored"):
            del discarded["hot"]
        if conflict.kind == "emptied" or (merging.adds and against_all.only_hot.rows):
            del discarded["both"]  # a row that has changed would be added to its former self
        added = {
            "hot": against_mirror.only_hot.rows,
            "cold": 0,
            "both": against_all.only_hot.rows,
            "all": hot.rows,
        }
        choices = tuple(
            Choice.of(pair.definition.name, one.id, keep, _EFFECTS[keep], rows, added[keep])
            for keep, rows in discarded.items()
        )
        described.append(
            Conflict(conflict.kind, one.id, conflict.cause, hot.rows, stored.rows, choices)
        )
    return described


async def table_conflict(pair: TierPair) -> Conflict | None:
    """One that stops every range: the lake has gone back, or a column cannot be followed."""
    name, cold, verified = pair.definition.name, pair.cold, pair.cold.verified
    commit = await pair.commit() if pair.lake else None
    rows = sum(file.rows for file in commit.snapshot.files) if commit else 0
    how = went_back(cold, commit) if commit else ""
    if verified and not commit:
        how = "is gone from its catalog"
    if how:
        good = await pair.verified_commit()
        files = {file.path: file.rows for file in good.snapshot.files} if good else {}
        now = {file.path: file.rows for file in commit.snapshot.files} if commit else {}
        effects = {
            "verified": ("the Iceberg table returns to its verified state", now, files),
            "current": ("the lake is accepted as it is now", files, now),
        }
        choices = tuple(
            Choice.of(name, "", keep, effect, _rows_beyond(lost, kept), _rows_beyond(kept, lost))
            for keep, (effect, lost, kept) in effects.items()
            if (commit if keep == "current" else good or (commit and commit.ledger.snapshot))
        )
        return Conflict("went_back", "", f"{cold.label} {how}", 0, rows, choices)
    if not commit:
        return None
    _, found = await identified(pair.clickhouse, pair.definition, cold, commit, ())
    if found.problem:
        options = {"hot": "the old values are given up, and cold rows read the column's default"}
        if effect := _keeping_cold_values(found):
            options["cold"] = effect
        choices = tuple(Choice.of(name, "", keep, effect, 0) for keep, effect in options.items())
        return Conflict("column", "", found.problem, 0, rows, choices)
    paths = {file.path for file in commit.snapshot.files}
    for partition, carried in pair.ledger.unmerged.items():
        if not paths.issuperset(carried):
            cause = f"another engine rewrote late rows of {partition} before they were merged"
            choice = Choice.of(name, "", "cold", "they stay unmerged, also under FINAL", 0)
            return Conflict("unmerged", "", cause, 0, rows, (choice,))
    return None


def _rows_beyond(files: Mapping[str, int], others: Mapping[str, int]) -> int:
    return sum(rows for path, rows in files.items() if path not in others)


def _keeping_cold_values(found: Identified) -> str:
    """What would explain every doubted column with no value given up, if anything would."""
    effects = []
    if found.lost or (found.is_renamed_without_trace and len(found.gone) != len(found.new)):
        return ""
    if found.is_renamed_without_trace:
        pairs = (f"{old} to {new}" for old, new in zip(found.gone, found.new, strict=True))
        effects.append(f"it was a rename: {', '.join(pairs)}")
    for name, fillings in found.unfilled.items():
        if not fillings or fillings[-1].is_present:
            return ""
        effects.append(f"{name} was materialized before its expression changed")
    return "; ".join(effects)


def complaint(conflicts: Sequence[Conflict]) -> str:
    return "\n".join(conflict.text for conflict in by_cause(conflicts))
