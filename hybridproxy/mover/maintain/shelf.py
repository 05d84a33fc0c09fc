"""A lake's derived tables on every replica, of whatever kind: build them, and retire them.

Each row of one names the data file that it came from. Files never change, so the next table takes
over the rows of those that are still there, and reads only the new ones. A table is made and filled
under a mark that says so, and only its last mark makes it current.

A Replicated database passes each CREATE, ALTER and DROP on, so those bear being sent to every
replica. It passes no rows on. A replica that joins gets the table empty, which counts as damage.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.replication import is_replicated_database
from hybridproxy.clickhouse.settings import EXACT, WRITING
from hybridproxy.iceberg.storage import Commit, in_files, spellings
from hybridproxy.model import Column, DataFile, TableName
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.rewrite.scratch import LOADING
from hybridproxy.sql.quote import among, identifier, literal, negated
from hybridproxy.tables.ddl.marks import Choice, Mark
from hybridproxy.tables.derived.current import digests_of, served_files
from hybridproxy.tables.derived.kinds import Derivation
from hybridproxy.tables.fence import own_policies
from hybridproxy.tables.fence.publish import guard_derived
from hybridproxy.tables.sources import describe

_ROWS_AT_ONCE = 1_500_000  # of small files, in one statement
_CHANGING = {
    **WRITING,
    "allow_suspicious_codecs": "1",
    "flatten_nested": "0",
    "data_type_default_nullable": "0",
    "max_table_size_to_drop": "0",
    "distributed_ddl_output_mode": "none_only_active",
    "distributed_ddl_task_timeout": "60",
}
_FILLING = {
    **LOADING,
    "max_bytes_before_external_group_by": str(2**29),
    "min_free_disk_ratio_to_perform_insert": "0.02",  # the hot table needs the rest
}


class _Found(NamedTuple):
    mark: Mark
    is_intact: bool  # it is complete, and has lost no row
    size: int


@dataclass
class Shelf:
    pair: TierPair
    commit: Commit
    progress: Progress
    has_changed: bool = False  # so the definition has to follow
    _found: dict[ClickHouse, dict[TableName, _Found]] = field(default_factory=dict)
    _kept: dict[TableName, Choice | None] = field(default_factory=dict)
    _has_failed: bool = False  # so an earlier table is still needed, as the start of the next
    _partial: list[str] | None = None

    def __post_init__(self) -> None:
        definition, cold = self.pair.definition, self.pair.cold
        self.files = served_files(definition, cold, self.commit)
        self._basis, self._covers = digests_of(definition, cold, self.commit)

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    async def open(self) -> None:
        """Find what the replicas that answer have."""
        name, prefix = self.pair.definition.name, f"{self.pair.cold.view.name}__"
        inventories = await self.pair.deployment.survey(name)
        for replica in self.pair.replicas.all:
            if replica.url not in inventories:
                continue
            marks = [each.mark for each in inventories[replica.url].values() if each.mark]
            ours = [
                mark
                for mark in marks
                if mark.recipe and mark.owner == name
                if mark.name.name.startswith(f"{prefix}{mark.recipe.kind}__")
            ]
            sizes = await _sizes(replica, [mark.name for mark in ours])
            self._found[replica] = {
                mark.name: _Found(mark, not mark.is_filling and mark.rows in (None, rows), size)
                for mark in ours
                if mark.name in sizes
                for rows, size in [sizes[mark.name]]
            }

    @property
    def last_choice(self) -> Choice | None:
        """Of the local columns and locators, unless the table's columns have changed since."""
        marks = (each.mark for found in self._found.values() for each in found.values())
        choices = [mark.choice for mark in marks if mark.choice and mark.basis == self._basis]
        return max(choices, key=lambda choice: choice.made_at, default=None)

    @property
    def kept_bytes(self) -> int:
        return sum(map(self.bytes_of, self._kept))

    def bytes_of(self, name: TableName) -> int:
        return max(found[name].size for found in self._found.values())

    async def provide(self, wanted: Derivation, choice: Choice | None = None) -> TableName | None:
        """Keep the table that every replica has of it, or build one. None if that fails."""
        name = self._present(wanted) or await self._built(wanted)
        if name:
            self._kept[name] = choice
        return name

    def give_up(self, name: TableName) -> None:
        """It stays until `close`, as the start of a smaller one."""
        del self._kept[name]

    async def close(self) -> None:
        """Make the tables that were provided current, on all replicas at about the same time."""
        for replica, found in self._found.items():
            for name, (mark, _, _) in found.items():
                if name in self._kept:
                    update = {"is_filling": False, "choice": self._kept[name]}
                    await self._remark(replica, mark, mark.model_copy(update=update))
                elif mark.is_filling:  # no definition has named it
                    await self._drop(replica, name)
                elif mark.covers == self._covers or (mark.choice and not self._has_failed):
                    retired = mark.model_copy(update={"basis": "", "covers": "", "choice": None})
                    await self._remark(replica, mark, retired)

    def _present(self, wanted: Derivation) -> TableName | None:
        def current(found: dict[TableName, _Found]) -> set[TableName]:
            return {
                name
                for name, (mark, is_intact, _) in found.items()
                if is_intact and (mark.recipe, mark.covers) == (wanted.recipe, self._covers)
            }

        return min(set.intersection(*map(current, self._found.values())), default=None)

    async def _built(self, wanted: Derivation) -> TableName | None:
        recipe, view = wanted.recipe, self.pair.cold.view
        # No name is used twice, so nothing that was remembered of another table applies to it.
        name = view._replace(name=f"{view.name}__{recipe.kind}__{secrets.token_hex(4)}")
        mark = Mark(
            name=name,
            owner=self.pair.definition.name,
            recipe=recipe,
            basis=self._basis,
            covers=self._covers,
            is_filling=True,
        )
        self.progress.step(f"Building the {recipe.kind} {recipe.name}")
        try:
            origin = "toLowCardinality(materialize('')) AS _hp_path, materialize(1) AS _hp_whole"
            # Read from the lake, times name a zone and no column is LowCardinality.
            typed = wanted.select(origin, f"FROM {self.pair.source.table.sql}")
            columns, _ = await describe(self.pair.clickhouse, f"({typed})")
            for replica in self._found:
                await guard_derived(replica, self.pair.definition, name)
            for replica in self._found:
                await self._build_on(replica, wanted, mark, columns)
        except ClickHouseError as error:
            self.progress.note(f"Warning: no {recipe.kind} {recipe.name}: {brief(error)}.")
            self._has_failed = True
            return None
        return name

    async def _build_on(
        self, replica: ClickHouse, wanted: Derivation, mark: Mark, columns: Sequence[Column]
    ) -> None:
        found, name = self._found[replica], mark.name
        await replica.execute(
            f"CREATE TABLE IF NOT EXISTS {name.sql} {wanted.structure(columns)} "
            f"COMMENT {literal(mark.comment)}",
            _CHANGING,
        )
        found[name] = _Found(mark, is_intact=False, size=0)
        comparison, cold = await self.pair.comparison("1"), self.pair.served_predicate
        if self._partial is None:
            # A file that holds rows on both sides of the watermark gives others after each move.
            every = [file.path for file in self.commit.snapshot.files]
            self._partial = sorted(await comparison.files_with(negated(cold), every))
        taken = await self._take_over(replica, wanted, name, columns)
        origin = (
            "toLowCardinality(_path) AS _hp_path, "
            f"NOT {in_files(self._partial, '_hp_path')} AS _hp_whole"
        )
        for paths in _batches([file for file in self.files if not spellings(file.path) & taken]):
            rows = f"FROM {comparison.iceberg} WHERE ({cold}) AND {in_files(paths)}"
            await replica.execute(
                f"INSERT INTO {name.sql} {wanted.select(origin, rows)}",
                {**_FILLING, **wanted.settings},
            )
        count, size = (await _sizes(replica, [name]))[name]
        found[name] = _Found(mark.model_copy(update={"rows": count}), is_intact=True, size=size)

    async def _take_over(
        self, replica: ClickHouse, wanted: Derivation, name: TableName, columns: Sequence[Column]
    ) -> set[str]:
        """Copy what an earlier table has of the files that are still there, and give their paths.

        A partition that has no other rows is linked, which takes neither time nor disk.
        """
        donors = [
            mark
            for mark, is_intact, _ in self._found[replica].values()
            if is_intact and mark.basis == self._basis
            if mark.recipe and wanted.is_part_of(mark.recipe)
        ]
        if not donors:
            return set()
        published = {each.table for each in self.pair.cold.derived_tables}
        donor = max(
            donors, key=lambda m: (m.covers == self._covers, m.name in published, m.rows or 0)
        )
        live = {
            each
            for file in self.files
            if file.path not in (self._partial or ())
            for each in spellings(file.path)
        }
        listed = await replica.rows(
            "SELECT _partition_id, groupUniqArray(_hp_path), "
            f"groupUniqArrayIf(_hp_path, NOT _hp_whole) FROM {donor.name.sql} GROUP BY ALL",
            EXACT,
        )
        taken = set()
        may_link = not await is_replicated_database(replica, name)
        names = ", ".join(identifier(column.name) for column in columns)
        for partition, paths, partial in listed:
            kept = live.intersection(paths).difference(partial)
            taken |= kept
            if may_link and kept == set(paths) and donor.recipe == wanted.recipe:
                await replica.execute(
                    f"ALTER TABLE {name.sql} ATTACH PARTITION ID {literal(partition)} "
                    f"FROM {donor.name.sql}",
                    _CHANGING,
                )
            elif kept:
                await replica.execute(
                    f"INSERT INTO {name.sql} SELECT {names} FROM {donor.name.sql} WHERE "
                    f"_partition_id = {literal(partition)} AND {among('_hp_path', sorted(kept))}",
                    _FILLING,
                )
        return taken

    async def _remark(self, replica: ClickHouse, old: Mark, new: Mark) -> None:
        if new != old:
            command = f"MODIFY COMMENT {literal(new.comment)}"
            await replica.execute(f"ALTER TABLE {new.name.sql} {command}", _CHANGING)
            self.has_changed = True

    async def _drop(self, replica: ClickHouse, name: TableName) -> None:
        await replica.execute(f"DROP TABLE IF EXISTS {name.sql}", _CHANGING)
        policies = await own_policies.read_own(replica, self.pair.definition.name)
        if its_own := [key for key in policies if key[0] == name]:
            await replica.execute(own_policies.removal(its_own))


async def _sizes(replica: ClickHouse, names: Sequence[TableName]) -> dict[TableName, list[int]]:
    """The rows and the bytes of those of the tables that exist."""
    if not names:
        return {}
    rows = await replica.rows(
        "SELECT name, ifNull(total_rows, 0), ifNull(total_bytes, 0) FROM system.tables "
        f"WHERE database = {literal(names[0].database)} "
        f"AND {among('name', (each.name for each in names))}",
        EXACT,
    )
    return {names[0]._replace(name=name): sizes for name, *sizes in rows}


def _batches(files: Sequence[DataFile]) -> Iterator[list[str]]:
    paths, rows = list[str](), 0
    for file in files:
        if paths and rows + file.rows > _ROWS_AT_ONCE:
            yield paths
            paths, rows = [], 0
        paths.append(file.path)
        rows += file.rows
    if paths:
        yield paths
