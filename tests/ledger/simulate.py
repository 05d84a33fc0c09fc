"""Generated histories of the model, with their invariants.

python -m tests.ledger.simulate --histories 100000
"""

import argparse
import random
import sys
from collections import Counter
from dataclasses import dataclass, field

from hybridproxy.ledger.ranges import HotRange
from hybridproxy.ledger.state import RangeState
from tests.ledger.mover import Mover
from tests.ledger.world import (
    DAYS,
    PARTITIONS,
    PLAIN,
    REPLICATED,
    SHARDS,
    SUMMING,
    UNNUMBERED,
    VALUES,
    World,
    minus,
    partition_of,
    summed,
)

# For how many steps a mover goes on. Races and kills matter most just after a commit.
TO_A_COMMIT, TO_THE_END = 0, 1000
_PAUSES = (1, 1, 2, 3, 5, 8, *[TO_A_COMMIT] * 6, *[TO_THE_END] * 3)
_DAYS = (0, 0, 0, 1, 1, 2, 2, *DAYS)  # mostly early ones, so that most inserts are late
# Each action of a History, with its weight and the choices for each argument.
ACTIONS = {
    "insert": (16, SHARDS, _DAYS, VALUES),
    "merge": (12, range(6), range(3)),
    "move_on": (8, (0, 0, 0, 1, 2), _PAUSES),
    "move_back": (3, (1, 2), _PAUSES),
    "trim": (12, _PAUSES),
    "proceed": (6, _PAUSES),
    "kill": (7,),
    "delete": (2, _DAYS, VALUES),
    "detach": (2, PARTITIONS[:2]),
    "attach": (3,),
    "restore": (1, range(4)),
    "revert_disk": (2, range(4)),
}
_OF_REPLICAS = {
    "insert_elsewhere": (10, SHARDS, _DAYS, VALUES),
    "fetch": (8, range(3)),
    "insert_and_lag": (8, SHARDS, _DAYS, VALUES),
    "stop_other": (2,),
    "fail_over": (4,),
    "rejoin": (12,),
    "merge_unnumbered": (6, range(6), range(3)),
}
# They go through Keeper's log, and in the model wait for both replicas.
_NEED_BOTH_REPLICAS = {"delete", "detach", "attach", "restore", "revert_disk"}
# Restores and the way back compare rows, which says little where a few of them fold into one.
_OF_FOLDING = {
    "insert": (16, SHARDS, _DAYS, (1, 1, 2, 4, -1)),
    **{name: ACTIONS[name] for name in ("merge", "move_on", "trim", "proceed", "kill")},
}
TABLES = (*[PLAIN] * 4, UNNUMBERED, *[REPLICATED] * 2, *[SUMMING] * 3)


def actions_of(table):
    if table.folds:
        return _OF_FOLDING
    return ACTIONS | _OF_REPLICAS if table.has_replicas else ACTIONS


class BrokenInvariantError(AssertionError):
    pass


def to_the_end(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


@dataclass
class History:
    world: World
    expected: list = field(default_factory=list)  # the rows of a plain MergeTree
    command: object = None  # the mover that is running
    set_aside: list = field(default_factory=list)  # parts that an operator has detached
    bypassed: set = field(default_factory=set)  # ranges that a witness has named
    seen: set = field(default_factory=set)  # states and kinds of conflict

    def insert(self, shard, day, value):
        self.world.insert(shard, [(day, value)])
        self.expected.append((day, value))

    def insert_elsewhere(self, shard, day, value):
        """On another replica. The part has its number now, and is seen when it is fetched."""
        if not self.world.is_other_down:
            self.world.insert(shard, [(day, value)], is_fetched=False)
            self.expected.append((day, value))

    def insert_and_lag(self, shard, day, value):
        """The other replica does not fetch it until somebody waits for that."""
        self.world.unsent.append(self.world.insert(shard, [(day, value)]))
        self.expected.append((day, value))

    def fetch(self, which):
        if (unfetched := self.world.unfetched) and not self.world.is_other_down:
            self.world.parts.append(unfetched.pop(which % len(unfetched)))

    def stop_other(self):
        self.world.is_other_down = True

    def fail_over(self):
        """A mover loses its server, and ends."""
        if not self.world.is_other_down:
            self.kill()
            self.world.fail_over()

    def rejoin(self):
        self.world.is_other_down = False

    def merge_unnumbered(self, which, start):
        """By a replica that has joined without enable_block_number_column."""
        self.world.has_unnumbered = True
        self.merge(which, start, is_numbered=False)

    def merge(self, which, start, is_numbered=True):
        world = self.world
        counts = Counter((part.shard, part.partition) for part in world.parts)
        if not (places := sorted(place for place, parts in counts.items() if parts > 1)):
            return
        old, new = world.merged(*places[which % len(places)], start)
        if any(p.place == new.place and new.first < p.first < new.last for p in world.unfetched):
            return
        if not any(part in world.unsent for part in old):
            world.replace_parts(old, new if is_numbered else new.renumbered())

    def move_on(self, days, steps):
        watermark = min(self.world.watermark + days, len(DAYS))
        self._start(lambda mover: mover.move(watermark), steps)

    def move_back(self, days, steps):
        if not self.set_aside:  # the witness of the DETACH would refuse it
            watermark = max(self.world.watermark - days, 0)
            self._start(lambda mover: mover.move(watermark), steps)

    def trim(self, steps):
        self._start(Mover.trim, steps)

    def _start(self, command, steps):
        """The lock lets one mover run at a time, so an earlier one goes on instead. None starts
        while a replica is down."""
        if not self.command and not self.world.is_other_down:
            self.command = command(Mover(self.world))
        self.proceed(steps)

    def proceed(self, steps):
        stored = self.world.stored
        for _ in range(steps or TO_THE_END):
            if not self.command or next(self.command, "done") == "done":
                self.command = None
                return
            if steps == TO_A_COMMIT and self.world.stored != stored:
                return

    def kill(self):
        """Any time may pass before the next mover comes."""
        self.command, self.world.replaced = None, []

    def delete(self, day, value):
        """A mutation that goes round the proxy. The ledger must notice it in exported rows."""
        if self.command or self.set_aside:  # a mover waits for mutations, or exports again
            return
        world, row, name = self.world, (day, value), partition_of((day, value))
        ledger = world.ledger().sources["t"]
        record = ledger.ranges.get(name)
        world.delete_by_hand(row)
        self.expected = [each for each in self.expected if each != row]
        served = world.lake(world.cold, name)
        mirror = world.mirror(world.cold, name, record) if record else []
        is_emptied = not any(one.id == name for one in world.ranges(world.cold))
        is_moving = name in ledger.in_transit or ledger.predicate != world.cold
        if row in minus(served, mirror) or (row in served and (is_emptied or is_moving)):
            self.bypassed.add(name)

    def detach(self, partition):
        is_cold = 2 * int(partition) + 2 <= self.world.watermark
        if is_cold and not self.command and not self.set_aside:
            self.set_aside = self.world.parts_of(partition)
            self.world.parts = minus(self.world.parts, self.set_aside)

    def attach(self):
        if self.set_aside and not self.command:
            self._attach(self.set_aside)
            self.set_aside = []

    def _attach(self, parts):
        self.world.attach(parts)
        self.world.attached_at += 1

    def restore(self, which):
        """Attach trimmed rows from a backup. They are the same rows, so none may count twice."""
        if self.world.trimmed and not self.command:
            self._attach([self.world.trimmed.pop(which % len(self.world.trimmed))])

    def revert_disk(self, which):
        """A trimmed part is back under its old name, and no witness tells of it."""
        world = self.world
        if world.trimmed and world.table.has_offsets and not self.command:
            part = world.trimmed[which % len(world.trimmed)]
            if not world.parts_of(part.partition, [part.shard]):
                world.trimmed.remove(part)
                world.parts.append(part)

    def check(self):
        """No row is lost, and each is served exactly once unless a conflict names its range."""
        world, observer = self.world, Mover(self.world)
        parts = [*world.parts, *world.unfetched, *world.detached, *self.set_aside]
        stored = [row for part in parts for row, _ in part.rows] + world.lake(world.cold)
        if not world.table.folds and (lost := minus(self.expected, stored)):
            raise BrokenInvariantError(f"{lost} are lost")
        self.seen.update(observer.ledger.state_of(name) for name in PARTITIONS)
        found = to_the_end(observer.status())
        self.seen.update(conflict.kind for conflict in found.conflicts)
        served = world.hot(f"NOT {world.cold}") + world.lake(world.cold)
        served += [row for part in world.unfetched for row, _ in part.rows]  # in good time
        for need in found.needs:
            if need.action == "replace":
                served = minus(served, world.mirror(world.cold, need.range.id, need.record))
            served += world.needed_rows(need)
        in_transit = set(observer.ledger.in_transit)  # checked once a mover has finished with them
        if world.table.folds and in_transit:
            served, in_transit = self._beside_a_trim(served, observer.ledger)
        excused = {
            *(conflict.range.id for conflict in found.conflicts),
            *self.bypassed,
            *(part.partition for part in self.set_aside),
            *in_transit,
        }
        served, expected = (
            sorted(row for row in rows if partition_of(row) not in excused)
            for rows in (served, self.expected)
        )
        if world.table.folds:
            served, expected = summed(served), summed(expected)
        if served != expected:
            raise BrokenInvariantError(f"{served} are served in place of {expected}")
        return excused

    def _beside_a_trim(self, served, ledger):
        """Add what the views serve of a folding table's trim. Also gives what they refuse."""
        world, [name] = self.world, ledger.trim.ranges
        record, one = ledger.ranges[name], HotRange(name)
        left = world.parts_up_to_offsets(HotRange(name, offsets=record.offsets))
        if name in world.cancelled:  # which the query log tells
            return served, {name}
        if not left or not left.is_crossed:
            return served + world.hot(world.cold, one, after=record.offsets), set()
        if left.blocks != record.blocks:
            return served, {name}
        self.seen.add("crossed")
        mirror = world.mirror(world.cold, name, record)
        return minus(served, mirror) + world.hot(world.cold, one), set()

    def finish(self):
        """Left in peace, a move and a trim free every cold row that is in no conflict."""
        self.rejoin()
        self.proceed(TO_THE_END)
        self.attach()
        while self.world.unfetched:
            self.fetch(0)
        self.move_on(0, TO_THE_END)
        self.trim(TO_THE_END)
        excused = self.check()
        if left := [r for r in self.world.hot(self.world.cold) if partition_of(r) not in excused]:
            raise BrokenInvariantError(f"{left} were not freed")
        if self.bypassed:
            self.seen.add("bypassed")


def generate(seed):
    """Gives the kind of table, and the steps."""
    chance = random.Random(seed)
    table = chance.choice(TABLES)
    actions = actions_of(table)
    weights = [weight for weight, *_ in actions.values()]
    names = chance.choices(list(actions), weights, k=chance.randint(6, 22))
    steps = [(name, *map(chance.choice, actions[name][1:])) for name in ["insert"] * 5 + names]
    steps.insert(5, ("move_on", chance.randint(1, 4), chance.choice([TO_THE_END, *_PAUSES])))
    return table, steps


def play(table, steps):
    """Gives what the history has seen. Raises if it breaks an invariant."""
    history, checked = History(World(table)), None
    world = history.world
    for name, *arguments in steps:
        if name in _NEED_BOTH_REPLICAS:
            history.rejoin()
            world.unsent = []
        getattr(history, name)(*arguments)
        state = world.stored, world.watermark, tuple(world.parts), len(history.set_aside)
        if state != checked and world.watermark + len(world.files):
            history.check()
        checked = state
    history.finish()
    return history.seen


def failure(table, steps):
    try:
        play(table, steps)
    except Exception as error:
        return error
    return None


def shrink(table, steps):
    """Leave steps out for as long as the history fails in the same way."""
    kind = type(failure(table, steps))
    while True:
        shorter = ([*steps[:at], *steps[at + 1 :]] for at in range(len(steps)))
        found = next((s for s in shorter if type(failure(table, s)) is kind), None)
        if found is None:
            return steps
        steps = found


class FailedHistoryError(AssertionError):
    def __init__(self, seed):
        table, steps = generate(seed)
        self.steps = shrink(table, steps)
        error = failure(table, self.steps)
        super().__init__(f"Seed {seed}: {error!r}\nplay({table}, {self.steps})")


def simulate(seeds):
    """Gives the number of histories that saw each state and each kind of conflict."""
    counts = Counter()
    for seed in seeds:
        try:
            counts.update(play(*generate(seed)))
        except Exception as error:
            raise FailedHistoryError(seed) from error
    return counts


def main():
    parser = argparse.ArgumentParser(description="Run generated histories of the ledger's model.")
    parser.add_argument("--histories", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    try:
        counts = simulate(range(options.first_seed, options.first_seed + options.histories))
    except FailedHistoryError as error:
        sys.exit(str(error))
    print(f"{options.histories:,} histories kept the invariants. So many of them saw:")
    for what, count in counts.most_common():
        label = f"the state {what.value}" if isinstance(what, RangeState) else f"a conflict: {what}"
        if what == "crossed":
            label = "a merge that crossed a trim, and no conflict"
        print(f"{count:>9,}  {label}")


if __name__ == "__main__":
    main()
