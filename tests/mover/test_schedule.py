"""keep_hot."""

from datetime import datetime
from types import SimpleNamespace

import pytest

from hybridproxy.config.amounts import Period
from hybridproxy.config.tables import TableKeys
from hybridproxy.embedded.node import wait_until
from hybridproxy.errors import HybridError
from hybridproxy.ledger.state import Ledger
from hybridproxy.model import TableName
from hybridproxy.mover.schedule.policy import due_value, is_upkeep_due
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.watermarks import Watermark
from tests.support.proxy import proxy

RECENT = "SELECT today() - number, number, '' FROM numbers(120)"
OFTEN = {"trim_grace": "3s", "move_interval": "2s"}


def assert_30_days_are_hot(table):
    """If midnight has passed since the insert, the move may have taken one more day."""
    moved = table.iceberg().scan().count()
    midnights = int(table.sql(f"SELECT today() - max(day) FROM {table.plain}"))
    assert moved in (89, 89 + midnights)


def due(kind, value, count, unit):
    watermark = Watermark.of(value, parse_type(kind), "Europe/Berlin")
    definition = SimpleNamespace(
        name=TableName("db", "t"), timezone="Europe/Berlin", watermarks={"w": watermark}
    )
    definition.as_served = definition  # nothing is exported ahead
    now = datetime.fromisoformat("2025-03-30T22:45:10Z").timestamp()  # 00:45 on the 31st, after DST
    return due_value(definition, "w", Period(count, unit), now)


@pytest.mark.parametrize(
    ("kind", "count", "unit", "expected"),
    [
        ("Date", 1, "day", "2025-03-30"),
        ("Date", 1, "hour", "2025-03-30"),
        ("Date", 2, "week", "2025-03-17"),
        ("Date", 1, "month", "2025-02-28"),
        ("Date", 3, "month", "2024-12-31"),
        ("Date32", 1, "year", "2024-03-31"),
        ("DateTime", 90, "day", "2024-12-31 00:00:00"),
        ("DateTime", 24, "hour", "2025-03-29 23:00:00"),
        ("DateTime64(3, 'UTC')", 1, "day", "2025-03-29 00:00:00"),
        ("Date", 50, "year", "2020-01-01"),
        ("Date", 9000, "year", "2020-01-01"),
    ],
)
def test_where_the_watermark_is_due(kind, count, unit, expected):
    assert due(kind, "2020-01-01", count, unit) == expected


def test_a_watermark_that_is_no_time_is_refused():
    with pytest.raises(HybridError, match="needs a date or a time"):
        due("UInt64", "5", 1, "day")


@pytest.mark.slow
def test_two_proxies_move_trim_and_carry_late_rows_with_no_write_to_the_file(tiering):
    table = tiering(start="2001-01-01", table_keys={"keep_hot": "30 days"}, keys=OFTEN).fill(RECENT)
    old = f"SELECT count() FROM {table.hot} WHERE day < toStartOfMonth(today() - 30)"
    old += " SETTINGS log_queries = 0"  # or the first trim would stop for this very reader
    with proxy(table.config(), table.folder) as one, proxy(table.config(), table.folder) as two:
        text = one.config.read_text()
        wait_until(lambda: table.sql(old) == "0\n", "the trim", 180)
        assert_30_days_are_hot(table)
        table.assert_right()
        table.insert("(today() - 100, 100, '')")
        wait_until(lambda: table.sql(old) == "0\n", "the late row to be moved and trimmed", 180)
        for hybrid in (one, two):
            assert hybrid.sql(f"SELECT count() FROM {table.name}") == "121\n"
            assert '"level": "error"' not in hybrid.log.read_text().lower()
        assert one.config.read_text() == text
    table.assert_right()


@pytest.mark.parametrize(
    ("keys", "due"),
    [
        ({}, False),
        ({"keep_snapshots": "never"}, False),
        ({"keep_snapshots": "0s"}, True),
        ({"keep_hot": "9 days"}, True),
    ],
)
def test_which_keys_schedule_upkeep(keys, due):
    entry = {"tier_by": "day", "watermarks": {"hot_from": "2025-01-01"}, **keys}
    config = TableKeys.model_validate({"catalogs": {"lake": {}}, "tables": {"db.t": entry}})
    assert is_upkeep_due(config.tables["db.t"], Ledger(last_upkeep=1), 90_000) == due


@pytest.mark.slow
def test_keep_hot_moves_trims_and_maintains_and_the_lake_keeps_every_row(tiering):
    table = tiering(cluster="", start="2001-01-01", table_keys={"keep_hot": "30 days"}).fill(RECENT)
    with proxy(table.config(), table.folder) as hybrid:
        wait_until(lambda: "removed 0 rows past keep_total" in hybrid.log.read_text(), "upkeep")
    assert_30_days_are_hot(table)
    table.assert_right()


@pytest.mark.slow
def test_a_failure_is_logged_and_the_proxy_goes_on(tiering):
    table = tiering(
        engine="ReplacingMergeTree ORDER BY id",
        start="2001-01-01",
        table_keys={"keep_hot": "1 day"},
    ).fill(RECENT)
    with proxy(table.config(), table.folder) as hybrid:
        wait_until(lambda: "ORDER BY lacks day" in hybrid.log.read_text(), "the refusal")
        assert hybrid.sql(f"SELECT count() FROM {table.name}") == "120\n"


@pytest.mark.slow
def test_without_keep_hot_serve_moves_and_deletes_nothing(tiering):
    table = tiering(keys={"trim_grace": "1s", "move_interval": "1s"}).fill()
    table.move("2025-03-01")
    table.insert("('2025-01-05', 1, 'late')")
    before = table.iceberg().metadata_location, table.hot_partitions()
    # Tables take their turns in the file's order, so this one's run shows that both had theirs.
    scheduled = tiering(table_keys={"keep_hot": "100 years"}).fill()
    config = table.config()
    config["tables"] |= scheduled.config()["tables"]
    ran = "hybridproxy_mover_last_success_timestamp_seconds"
    with proxy(config, table.folder) as hybrid:
        wait_until(lambda: hybrid.metric(ran, table=scheduled.name), "the scheduled table's run")
        assert hybrid.metric("hybridproxy_mover_running", table=table.name) is None
    assert (table.iceberg().metadata_location, table.hot_partitions()) == before
