"""Find out which of some ranges may be freed now. It only reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hybridproxy.clickhouse.servers import Server
from hybridproxy.ledger.events import MirrorFoundLacking
from hybridproxy.ledger.ranges import HotRange, RangeConflict
from hybridproxy.ledger.state import PartRows
from hybridproxy.ledger.trims import as_recorded
from hybridproxy.mover.conflicts import describe_conflicts
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.answers import decide
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.trim.census import take_census
from hybridproxy.mover.trim.parts import ActiveParts, Parts
from hybridproxy.mover.trim.read_back import ReadBack
from hybridproxy.mover.trim.sealing import unsealed
from hybridproxy.mover.trim.straddling import part_rows
from hybridproxy.sql.quote import among


@dataclass
class Verified:
    """A range that is neither in `rows` nor in `kept` has changed meanwhile."""

    rows: dict[str, int] = field(default_factory=dict)  # that may be freed, by range
    sizes: dict[str, int] = field(default_factory=dict)  # of those rows, on all replicas
    late_rows: dict[str, int] = field(default_factory=dict)  # that would stay beside them
    kept: dict[str, str] = field(default_factory=dict)  # range -> why it must stay
    # Where it goes by the names of parts: those to detach, by range, and those to mutate.
    whole: dict[str, Parts] = field(default_factory=dict)
    straddling: list[PartRows] = field(default_factory=list)


@dataclass(frozen=True)
class Verifier:
    pair: TierPair
    servers: Sequence[Server]
    read_back: ReadBack

    async def up_to_offsets(self, ranges: Sequence[HotRange]) -> Verified:
        """Verify the rows up to the offsets of the ranges' records."""
        pair, records = self.pair, self.pair.ledger.ranges
        found = await review(pair, {one.id for one in ranges})
        disputed = {conflict.range.id for conflict in found.conflicts}
        late_rows = {need.range.id: need.rows for need in found.needs}
        grown = [one for one in ranges if one.id in late_rows]
        recorded = await decide(pair, as_recorded(pair.ledger, pair.circumstances, grown))
        for one in ranges:
            if one.id not in disputed and one.id not in late_rows:  # it was just confirmed whole
                record = records[one.id]
                recorded.append(replace(one, offsets=record.offsets, rows=record.rows))
        if pair.source.replicated:  # a row may have come below an offset until it was sealed
            still_open = await unsealed(pair, self.servers, {one.id for one in recorded})
            sealed = [one for one in recorded if one.id not in still_open]
            recorded = await decide(pair, as_recorded(pair.ledger, pair.circumstances, sealed))
        verified = await self.in_lake([one for one in recorded if one.offsets])
        verified.late_rows = late_rows
        return verified

    async def in_lake(self, ranges: Sequence[HotRange]) -> Verified:
        """Read the ranges' mirrors back. Their hot rows must just have been found as recorded."""
        verdict = await self.read_back.judge(ranges)
        conflicts, verified = [], Verified()
        for one in ranges:
            if cause := verdict.lacking.get(one.id):  # from now on an operator must settle it
                self.pair.ledger.apply(MirrorFoundLacking(one.id, cause))
                conflicts.append(RangeConflict("changed", one, cause))
            elif one.id not in verdict.changed:
                verified.rows[one.id] = one.rows
                verified.sizes[one.id] = one.rows * self.pair.source.stored_row_bytes
        verified.kept = await self.reasons(conflicts)
        return verified

    async def reasons(self, conflicts: Sequence[RangeConflict]) -> dict[str, str]:
        return {each.range: each.text for each in await describe_conflicts(self.pair, conflicts)}

    async def by_parts(self, names: Collection[str]) -> Verified:
        """Verify all cold rows of the ranges, and name the parts that hold them."""
        pair, servers, where = self.pair, self.servers, self.pair.cold_predicate
        # No part's name is ever used again, so equal lists mean that these parts were compared.
        before = await ActiveParts.of(pair.source, servers)
        ranges = await (await pair.comparison()).ranges(names)
        mixed = {name for name, each in (await take_census(pair, ranges)).items() if each.straddles}
        holding = await part_rows(pair, servers, where, mixed, hashed=True)
        reasons = await self._objections(ranges, before, holding)
        in_lake = await self.in_lake([one for one in ranges if one.id not in reasons])
        after = await ActiveParts.of(pair.source, servers)
        still = await part_rows(pair, servers, where, mixed, hashed=False)
        changed = {part.range for part in _without_checksums(holding) ^ _without_checksums(still)}
        reasons |= in_lake.kept
        verified = Verified()
        for one in ranges:
            parts = before.within(one.partitions)
            if one.id in changed or (one.id not in mixed and parts != after.within(one.partitions)):
                continue
            if one.id in reasons:
                verified.kept[one.id] = reasons[one.id]
            elif one.id in in_lake.rows:
                verified.rows[one.id], verified.sizes[one.id] = one.rows, 0
                if one.id not in mixed:
                    verified.whole[one.id] = parts
                    verified.sizes[one.id] = sum(p.size for each in parts.values() for p in each)
        verified.straddling = [part for part in holding if part.range in verified.rows]
        stored = {(s, part.name): part for s, parts in before.by_server.items() for part in parts}
        for part in verified.straddling:
            if whole := stored.get((part.server, part.name)):
                verified.sizes[part.range] += whole.size * part.rows // whole.rows
        return verified

    async def _objections(
        self, ranges: Sequence[HotRange], parts: ActiveParts, holding: Sequence[PartRows]
    ) -> dict[str, str]:
        reasons = {}
        # What is compared with Iceberg comes from one replica of each shard.
        for shard in {server.shard for server in self.servers}:
            replicas = [server for server in self.servers if server.shard == shard]
            if len(replicas) < 2:
                continue
            if self.pair.source.replicated:
                contents = [_part_names(each, ranges, parts, holding) for each in replicas]
            else:
                contents = [await self._checksums(each, ranges) for each in replicas]
            for one in ranges:
                if len({content.get(one.id) for content in contents}) > 1:
                    reasons[one.id] = f"the replicas of shard {shard} differ in it."
        found = await review(self.pair, {one.id for one in ranges})
        reasons = await self.reasons(found.conflicts) | reasons
        for need in found.needs:
            late = f"{need.rows:,} late rows are not in Iceberg; the next move carries them over."
            reasons.setdefault(need.range.id, late)
        return reasons

    async def _checksums(self, server: Server, ranges: Sequence[HotRange]) -> Mapping[str, str]:
        source = self.pair.source
        within = among(source.hot_range_id, (one.id for one in ranges))
        rows = source.merging.stored_rows(
            source.local.sql, f"({self.pair.cold_predicate}) AND {within}"
        )
        found = await server.rows(
            f"SELECT toString({source.hot_range_id}) AS _hp_range, "
            f"toString((count(), sum({source.hash}))) {rows} GROUP BY _hp_range"
        )
        return {row[0]: row[1] for row in found}


def _part_names(
    server: Server, ranges: Sequence[HotRange], parts: ActiveParts, holding: Sequence[PartRows]
) -> Mapping[str, str]:
    """For each range. On the replicas of a Replicated table, equal names mean equal parts."""
    straddling = defaultdict(list)
    for part in holding:
        if part.server == server.name:
            straddling[part.range].append(part.name)
    names = {}
    for one in ranges:
        whole = [part.name for part in parts.within(one.partitions)[server.name]]
        names[one.id] = str(straddling.get(one.id, whole))
    return names


def _without_checksums(parts: Iterable[PartRows]) -> set[PartRows]:
    return {part._replace(checksum=0) for part in parts}
