"""Tables of six months with their queries. A file has a CREATE, an INSERT and then the cases."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import logs
from tests.mover.tiering import Tiering

HOT_FROM = "2025-06-01"
_FOLDER = Path(__file__).parent
NAMES = ["requests", *sorted(path.stem for path in _FOLDER.glob("*.sql"))]
_SETUP = re.compile(r"CREATE TABLE \$T\s*\((.*)\)\s*ENGINE = (.*?);\s*INSERT INTO \$T (.*?);", re.S)


class Workload(NamedTuple):
    name: str
    columns: str
    engine: str
    key: str
    rows: str  # a SELECT
    queries: dict[str, str]

    def loaded(self, node, **options):
        """A hybrid table that is all hot, and a plain one with the very same parts."""
        print(f"Loading {self.name} ...", file=sys.stderr)
        table = Tiering(
            [node], self.name, self.columns, self.engine, cluster="", key=self.key, **options
        ).create()
        node.sql(f"INSERT INTO {table.local} {self.rows}")
        node.sql(f"OPTIMIZE TABLE {table.local} FINAL")
        node.sql(f"ALTER TABLE {table.plain} ATTACH PARTITION ALL FROM {table.local}")
        return table


def _wide(count):
    """It shows what a thousand columns cost to analyse, so it needs few rows."""
    columns = ", ".join(f"c{n} UInt32" for n in range(1000))
    values = ", ".join(f"number % {n + 2}" for n in range(1000))
    day = f"toDateTime('2025-01-01') + intDiv(number * 15552000, {count})"
    queries = {
        "count": "SELECT count() FROM $T",
        "groups": "SELECT c5, sum(c900) FROM $T GROUP BY c5 ORDER BY c5",
        "rows": "SELECT d, c7 FROM $T WHERE c998 = 17 ORDER BY d",
    }
    engine = "MergeTree PARTITION BY toYYYYMM(d) ORDER BY d"
    rows = f"SELECT {day}, {values} FROM numbers({count})"
    return Workload("wide", f"d DateTime, {columns}", engine, "d", rows, queries)


def workload(name, count):
    if name == "wide":
        return _wide(count)
    if name == "requests":
        return Workload(name, logs.COLUMNS, logs.ENGINE, "time", logs.rows(count), logs.QUERIES)
    setup, *cases = (_FOLDER / f"{name}.sql").read_text().split("-- case: ")
    columns, engine, rows = _SETUP.search(setup).groups()
    queries = dict(case.strip().split("\n", 1) for case in cases)
    return Workload(name, columns, engine, "d", rows.replace("$ROWS", str(count)), queries)


def bytes_on_disk(node, condition):
    return int(
        node.sql(f"SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND {condition}")
    )
