"""Two shards of two replicas are moved and trimmed while late rows arrive through every server."""

import pytest

from hybridproxy.mover.trim.session import TrimSession
from tests.cluster.replicated import just_before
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
    [
        pytest.param("MergeTree", False, marks=pytest.mark.slow),
        ("ReplacingMergeTree", True),
        pytest.param("SummingMergeTree", True, marks=pytest.mark.slow),
    ],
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


def test_a_part_is_not_trimmed_for_its_namesake_on_another_shard(replicated):
    """Without block numbers a mutation names parts, and a Replicated database passes it on."""
    table = replicated(
        columns=COLUMNS,
        engine="MergeTree ORDER BY (day, id) SETTINGS enable_block_number_column = 0",
        cluster="main",
        in_replicated_database=True,
    ).fill(ROWS)
    table.add("VALUES ('2025-01-02', 2, 1)")  # so the first shard has a part more
    table.sync()
    table.move(WATERMARK)
    with just_before(TrimSession, "announce", lambda: table.add("VALUES ('2025-01-02', 3, 1)")):
        table.trim()
    left = table.on_each(f"SELECT id FROM {table.local} WHERE day < '{WATERMARK}'")
    assert left == ["", "", "3", "3"]
    table.assert_right_everywhere()
