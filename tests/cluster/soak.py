"""Two proxies tier a table on two shards of two replicas, while any of them may be killed.

python -m tests.cluster.soak [--minutes 4] [--seed 0]

Writers insert new and late rows, each with an id of its own, and readers check every answer. It may
lack a row only while ClickHouse has not replicated that yet. An error is counted, and is no fault.
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import logging
import random
import re
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

import clickhouse_driver.errors

from hybridproxy.embedded.node import wait_until
from tests.cluster.replicated import Replicated
from tests.cluster.servers import cluster
from tests.support import native
from tests.support.background import repeating
from tests.support.proxy import NATIVE, proxy

DAYS, KEPT_DAYS, FIRST_ROWS = 120, 45, 60_000
_INSERT = {"async_insert": "0", "distributed_foreground_insert": "1"}
_QUORUM = {"insert_quorum": "2", "insert_quorum_timeout": "3000"}
_MOVED, _TRIMMED = "rows exported", r"freed \d"
_FAILURES = (OSError, EOFError, http.client.HTTPException, clickhouse_driver.errors.Error)


class Soak:
    def __init__(self, nodes, seed):
        self.nodes, self.pick = nodes, random.Random(seed)
        self.today = date.fromisoformat(nodes[0].sql("SELECT today()").strip())
        self.table = Replicated(
            nodes,
            "soak",
            columns="day Date, id UInt64",
            cluster="main",
            start=self._day(DAYS),
            table_keys={"keep_hot": f"{KEPT_DAYS} days"},
            keys={"trim_grace": "4s", "move_interval": "3s", **NATIVE},
        ).create()
        self.table.fill(f"SELECT today() - number % {DAYS}, number FROM numbers({FIRST_ROWS})")
        self.select = (
            f"SELECT countIf(id < {FIRST_ROWS}), sumIf(cityHash64(day, id), id < {FIRST_ROWS}), "
            f"arrayStringConcat(groupArrayIf(id, id >= {FIRST_ROWS}), ' ') FROM {{}}"
        )
        self.first_rows = self.table.sql(self.select.format(self.table.plain)).split()
        self.ids = itertools.count(FIRST_ROWS)
        self.sent, self.acknowledged, self.replicated = set(), set(), set()
        self.counts, self.faults, self.down = collections.Counter(), [], "nothing"
        self.proxies, self.running = [None, None], [contextlib.ExitStack() for _ in range(2)]
        self.logs = []

    def _day(self, days_ago):
        return str(self.today - timedelta(days_ago))

    def start_proxy(self, number):
        started = proxy(self.table.config(), self.table.folder)
        self.proxies[number] = self.running[number].enter_context(started)
        self.logs.append(self.proxies[number].log)

    def write(self, turn):
        """Every other row is late, and every third waits for both replicas."""
        row = next(self.ids)
        day = self._day(self.pick.randrange(KEPT_DAYS + 1, DAYS) if turn % 2 else 0)
        has_quorum = turn % 3 == 0
        self.sent.add(row)
        with contextlib.suppress(*_FAILURES):
            insert = f"INSERT INTO {self.table.name} VALUES ('{day}', {row})"
            reply = self.pick.choice(self.proxies).request(
                insert, _INSERT | (_QUORUM if has_quorum else {})
            )
            if reply.status == 200:
                self.acknowledged.add(row)
                self.counts["late rows acknowledged"] += turn % 2
                if has_quorum:
                    self.replicated.add(row)

    def read(self, number, is_native):
        due, acknowledged, down = set(self.replicated), set(self.acknowledged), self.down
        hybrid, select = self.proxies[number], self.select.format(self.table.name)
        try:
            if is_native:
                with native.driver(hybrid) as client:
                    answer = " ".join(map(str, client.execute(select)[0]))
            elif (reply := hybrid.request(select)).status == 200:
                answer = reply.text
            else:
                raise OSError(reply.text)
        except _FAILURES as error:
            what = re.sub(r"\d{3,}", "N", " ".join(str(error).split()))[:170]
            self.counts[f"errors with {down if down != 'nothing' else self.down} down: {what}"] += 1
            return
        self.counts[f"answers with {down} down"] += 1
        if acknowledged - self.check(answer, due, f"proxy {number}, with {down} down"):
            self.counts["answers without a row that was not replicated yet"] += 1

    def check(self, answer, due, who):
        """Gives the ids that the writers' rows in it have."""
        count, checksum, *ids = answer.split()
        found = collections.Counter(map(int, ids))
        wrong = {
            "has other first rows": [count] if [count, checksum] != self.first_rows else [],
            "lacks": due - found.keys(),
            "repeats": [row for row, times in found.items() if times > 1],
            "invents": found.keys() - set(self.sent),
        }
        for how, rows in wrong.items():
            if rows:
                self.faults.append(f"{time.strftime('%X')} {who} {how}: {sorted(rows)[:9]}")
        return found.keys()

    def settle(self):
        """Wait until every server can be written, and has all that was acknowledged by now."""
        acknowledged = set(self.acknowledged)
        for node in self.nodes:
            node.wait_until_writable()
        self.table.sync()
        self.replicated |= acknowledged

    def kill(self, what, seconds):
        self.counts[f"kills of {what}"] += 1
        self.down = what
        if what == "a proxy":
            number = self.pick.randrange(2)
            self.proxies[number].process.kill()
            self.running[number].close()
            self.start_proxy(number)
        else:
            others = self.pick.choice(self.nodes[1:])
            victims = {"ZooKeeper": self.nodes[0].keeper, "the listed server": self.nodes[0]}
            with victims.get(what, others).down():
                time.sleep(seconds)
        self.settle()
        self.down = "nothing"

    def logged(self, pattern):
        return sum(len(re.findall(pattern, log.read_text())) for log in self.logs)

    def let_the_mover_work(self, deadline):
        """Until it has ended one command, and is somewhere in the next."""
        ended = f"{_MOVED}|{_TRIMMED}"
        before = self.logged(ended)
        while self.logged(ended) == before and time.monotonic() < deadline:
            time.sleep(0.5)
        time.sleep(self.pick.uniform(0, 10))

    def run(self, seconds):
        victims = ["a proxy", "the listed server", "ZooKeeper", "another server"]
        with contextlib.ExitStack() as busy:
            for number in range(2):
                busy.enter_context(self.running[number])
                self.start_proxy(number)
            for number in range(2):
                busy.enter_context(repeating(self.write, 0.6))
                busy.enter_context(repeating(lambda turn, n=number: self.read(n, turn % 2), 0.4))
            deadline = time.monotonic() + seconds
            for what in itertools.cycle(victims):
                self.let_the_mover_work(deadline)
                if time.monotonic() > deadline:
                    break
                self.settle()
                self.kill(what, self.pick.uniform(3, 8))
        self.counts["moves by keep_hot"] = self.logged(_MOVED)
        self.counts["trims by keep_hot"] = self.logged(_TRIMMED)
        self.counts["tracebacks in the proxies' logs"] = self.logged("Traceback")

    def finish(self):
        """Left in peace, a move and a trim free every cold row, and all servers agree."""
        table, watermark = self.table, self._day(KEPT_DAYS)
        self.settle()
        table.move(watermark)
        table.trim()
        table.assert_freed_everywhere(watermark)
        wait_until(lambda: len(set(table.on_each(f"SELECT count() FROM {table.view}"))) == 1, "all")
        for node, answer in zip(
            self.nodes, table.on_each(self.select.format(table.view)), strict=True
        ):
            self.check(answer, self.acknowledged, f"{node.replica}, at the end,")
        self.counts["rows sent"] = len(self.sent)
        self.counts["rows acknowledged"] = len(self.acknowledged)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="an empty one, in which the logs then stay")
    given = parser.parse_args()
    logging.getLogger("clickhouse_driver").setLevel(logging.CRITICAL)
    with contextlib.ExitStack() as stack:
        folder = given.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        soak = Soak(stack.enter_context(cluster(folder.resolve(), shards=2)), given.seed)
        try:
            soak.run(given.minutes * 60)
            soak.finish()
        finally:
            for what, count in sorted(soak.counts.items()):
                print(f"{count:>7,}  {what}")
            print(*soak.faults[:40], f"{len(soak.faults):>7,}  wrong answers", sep="\n")
    if not soak.counts["trims by keep_hot"]:
        return "keep_hot never came to a trim, so this shows little. Give it more minutes."
    return bool(soak.faults or soak.counts["tracebacks in the proxies' logs"])


if __name__ == "__main__":
    sys.exit(main())
