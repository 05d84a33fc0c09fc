"""Late rows in tables of three segments."""

import itertools
from dataclasses import dataclass

import pytest

from tests.mover.test_offsets import trickle
from tests.mover.tiering import Tiering
from tests.support.proxy import proxy

KEYS = "PARTITION BY toYYYYMM(day) ORDER BY (day, id)"
_numbers = itertools.count()


@dataclass
class TwoLakes(Tiering):
    """January goes to a lake of its own."""

    def config(self):
        config = super().config()
        _, cold = segments = config["tables"][self.name]["segments"]
        lake = {"catalog": "lake", "table": f"lake.{self.stem}_old"}
        segments.append({"name": "old", "iceberg": lake, "where": cold["where"]})
        segments[1]["where"] += " AND day >= '2025-02-01'"
        segments[2]["where"] += " AND day < '2025-02-01'"
        return config


@dataclass
class WithWarm(Tiering):
    """The tiered table is the warm one. Inserts go to a further one, which serves May on."""

    def config(self):
        config, first = super().config(), f"{self.local}_first"
        self.sql(f"CREATE TABLE IF NOT EXISTS {first} AS {self.local}")
        segments = config["tables"][self.name]["segments"]
        segments[0]["where"] += " AND day < '2025-05-01'"
        segments.insert(0, {"name": "first", "source": first, "where": "day >= '2025-05-01'"})
        return config

    def insert_first(self, values):
        for table in (f"{self.local}_first", self.plain):
            self.sql(f"INSERT INTO {table} VALUES {values}", async_insert="0")


def made(kind, nodes, **options):
    return kind(nodes, f"segments{next(_numbers)}x", cluster="", **options).create()


@pytest.mark.slow
def test_two_lakes_are_filled_under_a_trickle(nodes):
    table = made(TwoLakes, nodes).fill()
    with trickle(table):
        table.move("2025-03-15")
        table.trim()
    old = "day < '2025-03-15' AND note NOT LIKE 'late%'"
    assert table.sql(f"SELECT count() FROM {table.hot} WHERE {old}") == "0\n"
    table.assert_right()
    with proxy(table.config(), table.folder) as hybrid:
        for month in (1, 2):
            table.insert(f"('2025-0{month}-05', 41, '41')")
            count = "SELECT toMonth(day), count() FROM {} GROUP BY 1 ORDER BY 1"
            assert hybrid.sql(count.format(table.name)) == table.sql(count.format(table.plain))


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine", ["SummingMergeTree", pytest.param("MergeTree", marks=pytest.mark.heavy)]
)
def test_late_rows_show_from_the_first_table_and_from_the_warm_one(nodes, engine):
    table = made(WithWarm, nodes, columns="day Date, id UInt64, n Int64", engine=f"{engine} {KEYS}")
    table.fill("SELECT toDate('2025-01-01') + intDiv(number, 10), number, 5 FROM numbers(1200)")
    table.move("2025-01-20")
    table.trim()
    commands = [("move", "hot_from", day) for day in ("2025-01-20", "2025-01-25")] + [("trim",)]
    for number, words in enumerate(commands, 1):
        table.insert(f"('2025-01-05', 41, {number})")
        table.insert_first(f"('2025-01-05', 41, {number * 10})")
        table.run(*words)
        table.insert_first(f"('2025-01-06', 51, {number * 10})")
        table.assert_right()
    assert table.sql(f"SELECT count() FROM {table.hot} WHERE day < '2025-01-25' AND n = 5") == "0\n"
