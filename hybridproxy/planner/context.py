"""All that a plan depends on besides the statement."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from hybridproxy.model import Dependent, HybridTable, Segment, Snapshot, TableName
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.plan import NotApplicable
from hybridproxy.planner.prune.domain import Hyperrectangles

SegmentKey = tuple[TableName, str]


@dataclass(frozen=True)
class Context:
    tables: Mapping[TableName, HybridTable]
    functions: Functions
    hyperrectangles: Mapping[SegmentKey, Hyperrectangles] = field(default_factory=dict)
    snapshots: Mapping[SegmentKey, Snapshot] = field(default_factory=dict)
    caching: bool = False
    summarized: frozenset[TableName] = frozenset()  # whose rollups and statistics may answer
    database: str = "default"
    server_timezone: str = "UTC"
    filesystem_cache: str = ""  # the server's, for lakes on S3
    settings: Mapping[str, str] = field(default_factory=dict)  # those that differ from the default
    params: Mapping[str, str] = field(default_factory=dict)
    shadows: frozenset[str] = frozenset()  # temporary and external tables
    # The caller's row filter. It is "1" where the segments apply the policies themselves.
    policies: Mapping[TableName, str] = field(default_factory=dict)
    doubts: Mapping[TableName, NotApplicable] = field(default_factory=dict)
    dependents: Mapping[TableName, Dependent] = field(default_factory=dict)

    def snapshot(self, table: HybridTable, segment: Segment) -> Snapshot | None:
        """The Iceberg snapshot that the segment reads, if it has one and that is known."""
        found = self.snapshots.get((table.name, segment.name))
        return found if found and found.metadata_location == segment.metadata_location else None

    def resolve(self, parts: tuple[str, ...]) -> TableName | None:
        if len(parts) == 1 and parts[0] not in self.shadows:
            return TableName(self.database, parts[0])
        return TableName(*parts) if len(parts) == 2 else None

    def hybrid(self, parts: tuple[str, ...]) -> HybridTable | None:
        name = self.resolve(parts)
        return self.tables.get(name) if name else None
