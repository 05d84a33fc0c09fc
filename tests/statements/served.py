"""A tiered table behind a proxy, whose plain twin gets the same statements."""

import contextlib
from dataclasses import dataclass

from hybridproxy.embedded.node import wait_until
from tests.mover.tiering import Tiering
from tests.support.proxy import NATIVE, Proxy, proxy

COLUMNS = "day Date, id UInt64, v UInt32, note String"
ROWS = (
    "SELECT toDate('2025-01-01') + intDiv(number, 10), number, number * 7 % 1000, "
    "toString(number % 7) FROM numbers(1500)"
)
SYNC = {"mutations_sync": "2", "async_insert": "0", "database": "db"}


def tiered(table: Tiering, rows=ROWS):
    """January and February are cold, March lies on both sides, and the rest is hot."""
    table.fill(rows).move("2025-03-01")
    table.trim()
    table.move("2025-04-01")
    return table


@dataclass
class Served:
    table: Tiering
    proxy: Proxy

    def ours(self, statement):
        """`$T` is the table, and `$O` starts the name of any other."""
        return statement.replace("$T", self.table.name).replace("$O", f"db.{self.table.stem}_o")

    def theirs(self, statement):
        return statement.replace("$T", self.table.plain).replace("$O", f"db.{self.table.stem}_p")

    def ask(self, statement, **params):
        return self.proxy.request(self.ours(statement), SYNC | params)

    def run(self, *statements, **params):
        for statement in statements:
            reply = self.ask(statement, **params)
            assert reply.status == 200, (statement, reply.text, self.proxy.log.read_text()[-3000:])
            self.table.sql(self.theirs(statement), **SYNC | params)

    def bypass(self, statement):
        for text in (self.ours(statement), self.theirs(statement)):
            self.table.sql(text, **SYNC)

    def answers(self, relation="$T"):
        final = "" if self.table.engine.startswith("MergeTree") else " SETTINGS final = 1"
        query = f"SELECT count(), sum(cityHash64(toString(tuple(*)))) FROM {relation}{final}"
        return self.ask(query), self.table.sql(self.theirs(query))

    def assert_right(self, relation="$T"):
        reply, expected = self.answers(relation)
        assert reply.text == expected

    def until_right(self):
        """It may fail meanwhile, but is never wrong."""

        def is_right():
            reply, expected = self.answers()
            assert reply.status != 200 or reply.text == expected
            return reply.status == 200

        wait_until(is_right, "the lake to follow", 90)

    def assert_right_in_the_lake(self):
        """With every row there, and none left in the hot table."""
        self.table.move("2026-01-01")
        self.table.trim()
        assert not any(self.table.hot_partitions())
        self.table.assert_right()


@contextlib.contextmanager
def serving(table, **keys):
    with proxy(table.config() | NATIVE | keys, table.folder) as started:
        yield Served(table, started)
