"""The order of a mover's steps, over the model. Every decision and event is the product's own.

A command is a generator that yields wherever another process may act, or this one may be killed.
"""

from hybridproxy.ledger import events, folding, sealing, trims
from hybridproxy.ledger.assess import assess
from hybridproxy.ledger.catch_up import CatchUp
from hybridproxy.ledger.encoding import encode
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.ledger.state import PartRows, Trim
from tests.ledger.world import PARTITIONS, SHARDS, by_range, checksum, days_of, minus, partition_of


class Mover:
    def __init__(self, world):
        self.world = world
        self.whole = world.ledger()
        self.ledger = self.whole.sources["t"]
        self.holds_merges = False  # the model's merges go on all the same, as OPTIMIZE would

    @property
    def facts(self):
        return self.world.circumstances(self.ledger)

    def decide(self, decision):
        answer = None
        while True:
            try:
                question = decision.send(answer)
            except StopIteration as end:
                return end.value
            answer = self.world.answer(question, self.holds_merges)
            yield

    def commit(self, *happened):
        self.ledger.apply(*happened)
        self.world.stored = encode(self.whole)
        yield

    def wait_for_replicas(self):
        while self.world.is_other_down:
            yield
        self.world.unsent = []

    def review(self, only=None, verified=()):
        found = yield from self.decide(assess(self.ledger, self.facts, only, verified))
        self.ledger.apply(*found.events)
        return found

    def catch_up(self, exported):
        yield from self.decide(CatchUp(self.whole, self.ledger, self.facts, exported).run())

    def status(self):
        yield from self.catch_up({})
        return (yield from self.review())

    def recover(self):
        trim = self.ledger.trim
        if trim and trim.by_offset and self.world.table.folds:
            yield from self._see_through(trim)
        elif trim and trim.by_offset:
            yield from self._conclude_by_offset(trim)
        elif trim and trim.mutated:
            yield from self._mutate(trim)
        elif trim:
            yield from self._conclude_detaching(trim)
        if self.ledger.restore:
            yield from self._finish_restore()
        if self.ledger.staging:
            self.world.staged = []
            yield from self.commit(events.StagingDropped())
        yield from self.catch_up({})
        self.ledger.apply(*map(events.LateRowsMerged, list(self.ledger.unmerged)))

    def move(self, watermark):
        world, exported, verified = self.world, {}, []
        yield from self.recover()
        had_records = set(self.ledger.ranges)
        if watermark > world.watermark:
            yield from self._export(f"NOT {world.cold} AND day < {watermark}", exported, verified)
        elif watermark < world.watermark and not (yield from self._bring_back(watermark)):
            return
        world.watermark = watermark
        yield
        yield from self.catch_up(exported)
        yield from self._carry(set(verified) - had_records)
        yield from self.commit()

    def _export(self, where, exported, verified):
        """Make the lake's copies equal to the hot rows."""
        world = self.world
        ranges = {one.id: one for one in world.ranges(where)}
        for name in PARTITIONS:
            rows, copies = (
                world.hot(where, ranges.get(name, HotRange(name))),
                world.lake(where, name),
            )
            if rows:
                exported[name] = checksum(rows)
            if sorted(rows) == sorted(copies):
                continue
            yield from self.wait_for_replicas()
            yield
            world.files = {path: minus(held, copies) for path, held in world.files.items()}
            world.write(rows)
            verified.append(name)
            yield from self.commit(events.CopiesAdded(name, len(rows) - len(copies)))

    def _carry(self, verified=(), only=None):
        found = yield from self.review(only, verified)
        for need in found.needs:
            yield from self.wait_for_replicas()
            rows = self.world.needed_rows(need)
            yield
            if need.action == "top up" and checksum(rows) != need.expected:
                continue
            if need.action == "replace":
                self.world.remove_mirror(need.range.id, need.record)
            files = [self.world.write(rows)]
            yield from self.commit(
                events.LateRowsCarried(need.range.id, need, checksum(rows), files, self.facts)
            )
        return found

    def _bring_back(self, watermark):
        """Gives whether the watermark may move."""
        world, where = self.world, f"{self.world.cold} AND day >= {watermark}"
        touched = by_range(world.lake(where))
        found = yield from self._carry()
        is_disputed = any(each.range.id in touched for each in found.conflicts)
        if is_disputed or minus(world.hot(where), world.lake(where)):
            return False
        lacking = minus(world.lake(where), world.hot(where))
        if (yield from self.review()).not_comparable.intersection(touched):
            return False
        if lacking:
            yield from self.commit(events.StagingPlanned("staging"))
            world.staged, world.trimmed = lacking, []
            yield
            yield from self.commit(
                events.RowsStaged("staging", by_range(lacking), f"day < {watermark}", self.facts)
            )
            yield from self._finish_restore()
        return True

    def _finish_restore(self):
        for name in PARTITIONS:
            if rows := [row for row in self.world.staged if partition_of(row) == name]:
                self.world.staged = minus(self.world.staged, rows)
                self.world.insert(SHARDS[0], rows)
                yield
        yield from self.commit(events.StagingDropped())

    def trim(self):
        yield from self.recover()
        yield from self.review()
        for name in [one.id for one in self.world.ranges(self.world.cold)]:
            for is_retry in (False, True):
                if self.world.table.folds:
                    yield from self._free_folding(name)
                    continue
                if name in self.ledger.ranges:
                    yield from self._free_by_offset(name, is_retry)
                if name in self.ledger.ranges:
                    yield from self._free_parts(name)
        yield from self.commit()

    def _range(self, name):
        return next((one for one in self.world.ranges(self.world.cold) if one.id == name), None)

    def reads_back(self, one):
        world, record = self.world, self.ledger.ranges.get(one.id)
        if not record:
            return False
        if checksum(world.mirror(world.cold, one.id, record)) == record.held:
            return True
        return not minus(world.hot(world.cold, one), world.lake(world.cold, one.id))

    def _free_by_offset(self, name, is_retry):
        one, record = self._range(name), self.ledger.ranges[name]
        if not one or not record.offsets:
            return
        straddles = one.rows < sum(len(part.rows) for part in self.world.parts_of(name))
        has_replicas = self.world.table.has_replicas
        if not (is_retry or straddles or has_replicas or trims.has_grown(one, record)):
            return
        if has_replicas and not self._is_sealed(name):
            yield from self.wait_for_replicas()
            self.world.seal()
            self.ledger.apply(*(yield from self.decide(trims.renamed_by_trim(self.ledger))))
        if (yield from self.review([name])).conflicts:
            return
        if has_replicas and not self._is_sealed(name):
            return
        for cut in (yield from self.decide(trims.as_recorded(self.ledger, self.facts, [one]))):
            if self.reads_back(cut):
                trim = Trim(ranges=[name], where=self.world.cold, by_offset=True)
                self.world.has_unnumbered = False
                yield from self.commit(events.TrimBegun(trim))
                yield from self._delete_up_to(trim, cut)

    def _delete_up_to(self, trim, cut):
        mixed = None
        if self.world.table.has_replicas:
            mixed, is_intact = yield from self.verify_mixed_parts(cut)
            if not is_intact:
                yield from self._end_trim(trims.Aftermath())
                return

        def is_verified(part, block):
            is_sound = mixed is None or not part.spans(cut.offsets) or part.key in mixed
            return is_sound and part.is_up_to(block, cut.offsets)

        yield from self._delete(trim, is_verified)
        yield from self._conclude_by_offset(trim)

    def verify_mixed_parts(self, cut):
        mixed = {part.key for part in self.world.parts_of(cut.id) if part.spans(cut.offsets)}
        yield
        intact = yield from self.decide(trims.as_recorded(self.ledger, self.facts, [cut]))
        return mixed, bool(intact)

    def _is_sealed(self, name):
        offsets, world = self.ledger.ranges[name].offsets, self.world
        return all(
            sealing.is_sealed(
                offsets.get(f"{shard}/{name}", -1),
                [(part.first, part.last) for part in world.parts_of(name, [shard])],
                world.sealed[shard],
            )
            for shard in SHARDS
        )

    def _free_folding(self, name):
        if name not in self.ledger.ranges:
            return
        self.holds_merges = True
        found = yield from self._carry(only=[name])
        self.holds_merges = False
        exported = folding.with_exported_parts(self.ledger, [name])
        if found.conflicts or not (yield from self.decide(exported)):
            return
        if not self.reads_back(HotRange(name, offsets=self.ledger.ranges[name].offsets)):
            return
        trim = Trim(ranges=[name], where=self.world.cold, by_offset=True)
        self.world.cancelled = set()
        yield from self.commit(events.TrimBegun(trim))
        if (yield from self.decide(folding.with_exported_parts(self.ledger, [name]))):
            yield from self._send(trim, [name])
        yield from self._see_through(trim)

    def _send(self, trim, names):
        offsets, days = self.ledger.ranges[names[0]].offsets, days_of(trim.where)
        yield from self.commit(events.TrimSent(names))
        yield from self._delete(
            trim,
            lambda part, block: part.is_up_to(block, offsets),
            lambda part: part.is_crossed(offsets, days),
        )

    def _see_through(self, trim):
        found = yield from self.decide(folding.after_trim_of_folding(self.ledger, self.facts, trim))
        if found.unfinished:
            yield from self._send(trim, found.unfinished)
            yield from self._see_through(trim)
        else:
            yield from self._end_trim(found)

    def _delete(self, trim, is_verified, fails_on=lambda part: False):
        days = days_of(trim.where)

        def is_doomed(part, row, block):
            return row[0] in days and is_verified(part, block)

        for shard in SHARDS:
            yield from self.wait_for_replicas()
            self.world.trimmed += self.world.delete(shard, trim.ranges[0], is_doomed, fails_on)
            yield

    def _conclude_by_offset(self, trim):
        in_doubt = self.world.has_unnumbered
        judging = trims.after_trim_by_offset(self.ledger, self.facts, trim, in_doubt)
        found = yield from self.decide(judging)
        yield from self._end_trim(found)

    def _end_trim(self, aftermath):
        self.ledger.apply(*aftermath.events)
        renamed = yield from self.decide(trims.renamed_by_trim(self.ledger))
        yield from self.commit(*renamed, events.TrimEnded())

    def _part_rows(self, name, where):
        days, found = days_of(where), []
        for part in self.world.parts_of(name):
            if (held := checksum([row for row, _ in part.rows if row[0] in days])).rows:
                found.append(PartRows(str(part.shard), part.name, name, held.rows, held.checksum))
        return found

    def _free_parts(self, name):
        world = self.world
        parts, holding = world.parts_of(name), self._part_rows(name, world.cold)
        if any(p.partition == name for p in [*world.unfetched, *world.unsent]):  # replicas differ
            return
        found = yield from self.review([name])
        if found.needs or found.conflicts or not holding or not self.reads_back(HotRange(name)):
            return
        if parts != world.parts_of(name):
            return
        yield
        if sum(part.rows for part in holding) == sum(len(part.rows) for part in parts):
            yield from self._detach(name, parts)
            return
        trim = Trim(ranges=[name], where=world.cold, mutated=holding)
        yield from self.commit(events.TrimBegun(trim))
        yield from self._mutate(trim)

    def _mutate(self, trim):
        verified = {(int(part.server), part.name) for part in trim.mutated}
        yield from self._delete(trim, lambda part, _: (part.shard, part.name) in verified)
        left, servers = self._part_rows(trim.ranges[0], trim.where), {str(s): s for s in SHARDS}
        listed = [*self.world.parts, *self.world.replaced]
        seen = {str(s): {part.name for part in listed if part.shard == s} for s in SHARDS}
        found = trims.after_trim_of_parts(self.ledger, self.facts, trim, left, servers, seen)
        yield from self.commit(*found.events, events.TrimEnded())

    def _detach(self, name, parts):
        trim = Trim(parts=[part.name for part in parts], ranges=[name])
        yield from self.commit(events.TrimBegun(trim))
        for part in parts:
            if part not in self.world.parts:  # a merge has taken it
                break
            self.world.parts.remove(part)
            self.world.detached.append(part)
            yield
        else:
            offsets = {part.place: part.last for part in parts}
            yield from self.commit(events.TrimMadeFinal(trim.parts, {name: offsets}, adds=False))
        yield from self._conclude_detaching(trim)

    def _conclude_detaching(self, trim):
        if trim.final:
            self.world.trimmed += self.world.detached
        else:
            self.world.attach(self.world.detached)
        self.world.detached = []
        yield
        yield from self.commit(events.TrimEnded())
