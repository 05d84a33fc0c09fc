"""Histories of a Replicated table, whose replicas lag, stop and rejoin around the commands.

For a long run: python -m tests.histories.replicas --histories 50
It needs what `make test-cluster` needs.
"""

import argparse
import collections
import contextlib
import random
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from hybridproxy.embedded.node import wait_until
from tests.cluster.replicated import Replicated
from tests.cluster.servers import cluster
from tests.histories.history import DAYS, History, SilentDifferenceError, day
from tests.mover.mortal import Mortal
from tests.mover.tiering import impatient

STEPS = {"insert": 3, "move": 2, "trim": 3, "move_back": 2, "delete": 1}
TROUBLES = {"lag": 4, "stop": 3, "rejoin": 2, "lose_keeper": 1}


def draw(seed, length=4):
    """Every other step is a trouble."""
    pick, names = random.Random(seed), ["move"]
    for number in range(length):
        weights = STEPS if number % 2 else TROUBLES
        names += pick.choices(list(weights), list(weights.values()))
    return [(name, pick.getrandbits(32)) for name in names]


class _Table(Replicated):
    def create(self):
        self.in_place, self.in_replicated_database = True, self.stem.endswith("r")
        self.behind = None  # the replica that lacks rows
        return super().create()

    def insert(self, values, shard=-1):
        """On either replica, but not on one that is behind."""
        node = self.nodes[0 if self.behind else shard]
        settings = {"async_insert": "0", "insert_deduplicate": "0"}
        node.sql(f"INSERT INTO {self.local} VALUES {values}", **settings)
        self.sql(f"INSERT INTO {self.plain} VALUES {values}", **settings)
        if not self.behind:
            self.sync()


class ReplicatedHistory(History):
    kind = _Table

    def _check(self, hybrid=None, may_fail=False):
        """Also on the other replica, unless it is in trouble."""
        table = self.table
        if table.behind:
            return super()._check(hybrid, may_fail)
        table.sync()
        if has_answered := super()._check(hybrid, may_fail):
            other, plain = self._rows(table.view, endpoint=table.nodes[1]), self._rows(table.plain)
            if other != plain:
                raise SilentDifferenceError(f"The other replica gives {other} for {plain}")
        return has_answered

    def _command(self):
        """The words of one, and the step that runs it again."""
        mark = max(min(self.mark + self.pick.choice([-31, 0, 12, 45]), DAYS), 0)
        if self.pick.random() < 0.5:
            return ["trim"], self.trim
        return ["move", "hot_from", day(mark)], lambda: self._move(mark)

    @contextlib.contextmanager
    def _troubled(self):
        self.table.behind = self.table.nodes[1]
        yield
        for node in self.table.nodes:
            node.wait_until_writable()
        self.table.behind = None

    def _amid(self, trouble):
        """A command is paused at some step, and goes on in the trouble. It may fail."""
        words, again = self._command()
        at = self.pick.randrange(1, 9)
        self.story.append(f"  {' '.join(words)}, in trouble from step {at}")
        with self._troubled():
            mortal = Mortal(self.table, *words, at=at, sign=signal.SIGSTOP)
            wait_until(lambda: mortal.signalled or not mortal.process.is_alive(), "the command")
            with trouble:
                status = mortal.resume() if mortal.signalled else 0
                self.tally["command fails" if status else "command ends"] += 1
                assert "Traceback" not in mortal.output, mortal.output
                self._check()
        self._check()
        again()

    def lag(self):
        table, (words, again) = self.table, self._command()
        what = self.pick.choice(["FETCHES", "PULLING REPLICATION LOG"])
        self.story.append(f"  without {what}")
        with self._troubled(), table.without(what, on=1), impatient():
            self.insert()
            status, said = self._run(*words)
            self.tally["command fails" if status else "command ends"] += 1
            names_it = f":{table.nodes[1].tcp_port}" in said or "differ" in said
            assert not status or names_it or "late rows" in said or "Free them first" in said, said
            self._check()
        self._check()
        again()

    def stop(self):
        self._amid(self.table.nodes[1].down())

    def lose_keeper(self):
        self._amid(self.table.nodes[0].keeper.down())

    def rejoin(self):
        """The replica loses its disk, and is made anew by the table's first CREATE statement."""
        table = self.table
        if table.in_replicated_database:
            table.nodes[1].sql(f"DROP DATABASE {table.stem} SYNC")
            table.nodes[1].sql(f"CREATE DATABASE {table.stem} ENGINE = {table.database_engine}")
            table.nodes[1].sql(f"SYSTEM SYNC DATABASE REPLICA {table.stem}")
        else:
            table.nodes[1].sql(f"DROP TABLE {table.local} SYNC")
            table.nodes[1].request(f"DROP VIEW {table.view}")
            table.replicate(1, table.local, table.nodes[1].replica)
        table.nodes[1].wait_until_writable()
        table.sync()
        self._carry()


def outcome(nodes, seed):
    """Gives the counts, and the story if it failed."""
    history = ReplicatedHistory(nodes, f"h{seed}{'ar'[seed % 2]}", seed)
    try:
        history.play(draw(seed))
    except Exception:
        failure = traceback.format_exc(limit=-4)[-2500:]
        return history.tally, "\n".join([f"Seed {seed}:", *history.story, failure])
    finally:
        history.close()
    return history.tally, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the first history's seed")
    parser.add_argument("--seeds", type=int, nargs="*", help="just these")
    given, total = parser.parse_args(), collections.Counter()
    with tempfile.TemporaryDirectory() as folder, cluster(Path(folder), shards=1) as nodes:
        for seed in given.seeds or range(given.first, given.first + given.histories):
            tally, story = outcome(nodes, seed)
            total += tally + collections.Counter(histories=1, failed=1 if story else 0)
            print(story or f"Seed {seed} holds.", flush=True)
    print(dict(sorted(total.items())))
    return bool(total["failed"])


if __name__ == "__main__":
    sys.exit(main())
