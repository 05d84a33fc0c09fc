"""Two shards of two replicas are moved and trimmed while late rows arrive through every server."""

import pytest

from tests.support.background import repeating

pytestmark = pytest.mark.heavy
SHARDS = 2
COLUMNS = "day Date, id UInt64, n UInt64"
ROWS = "SELECT toDate('2025-01-01') + intDiv(number, 10), number, 100000 FROM numbers(1200)"
WATERMARK = "2025-03-15"


def trickle(table):
    """Each late row has the key of an exported one."""

    def write(turn):
        row = turn * 311 % 730
        values = f"VALUES (toDate('2025-01-01') + {row // 10}, {row}, 1)"
        table.add(values, on=turn % len(table.nodes))

    return repeating(write, 0.3)


@pytest.mark.parametrize(
    ("engine", "in_replicated_database"),
    [("MergeTree", False), ("ReplacingMergeTree", True), ("SummingMergeTree", True)],
)
def test_exported_rows_are_freed_under_a_trickle(replicated, engine, in_replicated_database):
    table = replicated(
        columns=COLUMNS,
        engine=f"{engine} PARTITION BY toYYYYMM(day) ORDER BY (day, id)",
        cluster="main",
        in_replicated_database=in_replicated_database,
    ).fill(ROWS)
    with trickle(table):
        table.move(WATERMARK)
        table.trim()
    exported = f"SELECT count() FROM {table.local} WHERE day < '{WATERMARK}' AND n >= 100000"
    assert table.on_each(exported) == ["0"] * 4
    table.assert_right_everywhere()
    table.move(WATERMARK)
    table.trim()
    table.assert_freed_everywhere(WATERMARK)
    table.assert_right_everywhere()
