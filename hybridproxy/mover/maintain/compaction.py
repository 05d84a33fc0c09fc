"""Rewrite small files, and those of an earlier layout, into few that are sorted as a whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hybridproxy.iceberg.table import FILE_PREFIX
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.iceberg.writer import LAYOUT_MARK, WrittenFile, file_bytes
from hybridproxy.ledger.lake_events import named_files
from hybridproxy.mover.damage import naming_damage
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.run import MoverRun

_SMALL = 0.5  # of the target size


async def groups_to_compact(pair: TierPair) -> list[list[WrittenFile]]:
    """The groups of files that should each become one."""
    assert pair.lake
    lake, partitions, groups = pair.lake, defaultdict(list), []
    named = {path for files in named_files(lake.ledger) for path in files}
    target = file_bytes(lake.table)
    for path, file in (await in_thread(lake.contents)).data.items():
        if path in named:  # a file that a record names must go on holding those rows alone
            groups.append([file])
        elif file.file_size_in_bytes < target * _SMALL or _is_outdated(file):
            partitions[file.spec_id, repr(file.partition)].append(file)
    for files in partitions.values():
        groups += _packed(files, target)
    return [group for group in groups if len(group) > 1 or _is_outdated(group[0])]


async def compact(run: MoverRun, pair: TierPair) -> int:
    """Gives the number of files that were replaced."""
    transfer = await run.transfer(pair)
    groups = await groups_to_compact(pair)  # making the schema follow may have rewritten files
    for group in groups:
        async with naming_damage(pair), transfer.batch("1") as batch:
            batch.compacts = True
            await batch.rewrite([file.file_path for file in group])
        run.progress.advance(sum(file.record_count for file in group))
    return sum(map(len, groups))


def _is_outdated(file: WrittenFile) -> bool:
    name = file.file_path.rpartition("/")[2]
    return name.startswith(FILE_PREFIX) and not name.endswith(LAYOUT_MARK)


def _packed(files: list[WrittenFile], target: int) -> Iterator[list[WrittenFile]]:
    group, size = list[WrittenFile](), 0
    for file in sorted(files, key=lambda each: each.file_size_in_bytes):
        if group and size + file.file_size_in_bytes > target:
            yield group
            group, size = [], 0
        group.append(file)
        size += file.file_size_in_bytes
    yield group
