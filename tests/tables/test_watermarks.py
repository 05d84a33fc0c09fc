"""Watermarks as people type them, and the predicates that they stand in."""

import re

import pytest

from hybridproxy.config.load import load
from hybridproxy.errors import HybridError
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.watermarks import Watermark

JULY = "toDateTime('2025-06-30 22:00:00', 'UTC')"


def typed(text, kind=None):
    return Watermark.of(text, kind and parse_type(kind), "Europe/Berlin")


@pytest.mark.parametrize(
    ("text", "kind", "literal"),
    [
        *(
            (text, "Date", "toDate('2025-07-01')")
            for text in (
                "2025-07-01",
                "2025-7-1",
                "2025/07/01",
                "2025.7.1",
                "20250701",
                " 2025-07-01 00:00",
            )
        ),
        *(
            (text, "DateTime", JULY)
            for text in (
                "2025-07-01",
                "2025-7-1 0:00",
                "2025-06-30T22:00:00Z",
                "2025-07-01 07:00:00+09:00",
                "2025-06-30 17:00 -05",
            )
        ),
        ("2025-07-01 07:00:00", "Nullable(DateTime('Asia/Tokyo'))", JULY),
        (
            "2025-07-01 00:00:00.250",
            "DateTime64(3)",
            "toDateTime64('2025-06-30 22:00:00.25', 3, 'UTC')",
        ),
        ("2025-10-26 01:30:00Z", "DateTime", "toDateTime('2025-10-26 01:30:00', 'UTC')"),
        ("2025-10-26 00:30:00Z", "DateTime", "toDateTime('2025-10-26 00:30:00', 'UTC')"),
        ("1751320800", "DateTime", JULY),
        ("1950-01-01", "Date32", "toDate32('1950-01-01')"),
        ("1_000", "UInt32", "1000"),
        ("007", "UInt8", "7"),
        ("-5", "Int8", "(-5)"),
        (str(2**100), "Int128", f"CAST('{2**100}', 'Int128')"),
        ("007", "LowCardinality(String)", "'007'"),
        ("o'clock\\", "String", "'o\\'clock\\\\'"),
        ("2025/7/1", None, "toDate('2025-07-01')"),
        ("2025-07-01 00:00", None, JULY),
        ("12", None, "12"),
        ("eu", None, "'eu'"),
    ],
)
def test_spellings(text, kind, literal):
    watermark = typed(text, kind)
    assert watermark.literal == literal
    assert watermark.at(watermark.value) == watermark


@pytest.mark.parametrize(
    ("text", "kind", "complaint"),
    [
        ("01/07/2025", "Date", "ambiguous. Put the year first: 2025-01-07 or 2025-07-01"),
        ("13.07.2025", "Date", "Put the year first: 2025-07-13"),
        ("1/7/25", "Date", "ambiguous"),
        ("2025-06-31", "Date", "not in the calendar"),
        ("2025-07-01 12:00", "Date", "has a time of day"),
        ("1969-12-31", "Date", "outside the range"),
        ("2107-01-01", "DateTime", "outside the range"),
        ("2025-07-01 00:00:00.5", "DateTime", "finer than"),
        ("July", "Date", "Write it like 2025-07-01"),
        ("1.5", "UInt8", "not a number"),
    ],
)
def test_bad_values(text, kind, complaint):
    with pytest.raises(ValueError, match=complaint):
        typed(text, kind)


FILE = """\
version: 1
tables:
  db.events:
    watermarks:
      hot_from: 2025-07-01
    segments:
      - name: hot
        source: db.hot
        where: day >= {hot_from} -- recent
      - name: cold
        source: db.cold
        where: day < {hot_from}
"""


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("2025-07-01", "01/07/2025", ":5: .*hot_from: 01/07/2025 is ambiguous"),
        ("2025-07-01", "2025-02-31", ":5: .*not in the calendar"),
        ("< {hot_from}", "< {hot_form}", ":12: .*Did you mean hot_from"),
        ("< {hot_from}", "< {hot_from:Date}", ":12: .*with no type"),
        ("< {hot_from}", "< {hot_from}) OR (1", ":12: .*a stray \\)"),
        ("{hot_from}", "'{hot_from}'", ":5: .*no segment uses it"),
        ("name: cold", "name: hot", ":10: .*two segments are named hot"),
        ("db.cold", "db.events", ":11: .*the hybrid table itself"),
        ("db.cold", "SELECT 1", ":11: .*write a table"),
        ("source: db.cold", "iceberg: {catalog: lake, table: a.b}", ":11: .*not under catalogs"),
        ("tables:", "catalogs: {a: {warehouse: 'file:///x#2'}}\ntables:", ":2: .*cut it short"),
        ("  db.events:", "  events:", ":3: .*database.table"),
        ("    segments:", "    keep_hot: 90 days\n    segments:", ":6: .*needs an iceberg segment"),
        ("    segments:", "    keep_hot: 3m\n    segments:", ":6: .*write it like"),
    ],
)
def test_a_bad_entry_is_refused_with_its_line(tmp_path, old, new, complaint):
    path = tmp_path / "hybrid.yaml"
    path.write_text(FILE.replace(old, new))
    with pytest.raises(HybridError, match=f"hybrid.yaml{complaint}"):
        load(path)


ROWS = """SELECT number AS id, toDate('2025-06-01') + intDiv(number, 24) AS day,
    CAST(1748728800 + 3600 * number AS DateTime) AS at,
    CAST(1748728800 + number / 8 AS DateTime64(3)) AS fine,
    ['eu', 'us', 'asia'][number % 3 + 1] AS region, nullIf(number % 9, 0) AS maybe,
    number / 2 AS score,
    toUUID(reinterpretAsUUID(sipHash128(number))) AS uid, range(number % 3) AS list
    FROM numbers(1500)"""


@pytest.mark.parametrize(
    ("hot", "cold", "value"),
    [
        ("at >= {w}", "at < {w}", "2025-07-01"),
        ("{w} < fine", "fine <= {w}", "2025-06-01 00:01:00.125"),
        ("at >= '2025-07-01 00:00:00'", "at < toDateTime('2025-07-01 00:00:00')", ""),
        ("toDate(at) >= {w}", "toDate(at) < {w}", "2025/7/1"),
        ("toYYYYMM(day) >= {w}", "day < '2025-07-01'", "202507"),
        ("day >= {w} - 7", "NOT (day >= {w} - 7)", "2025-07-01"),
        ("id % 16 < {w}", "id % 16 >= {w}", "4"),
        ("region IN ({w}, 'us')", "region NOT IN ({w}, 'us')", "eu"),
        ("region >= {w}", "region < {w}", "eu"),
        ("maybe >= {w} OR maybe IS NULL", "maybe < {w}", "5"),
        ("cityHash64(uid) % 2 = 0", "cityHash64(uid) % 2 = 1", ""),
        ("has(list, 1)", "NOT has(list, 1)", ""),
        ("intDiv(1500, length(region)) > 500", "length(region) > 2", ""),
    ],
)
def test_each_row_is_served_once_in_any_time_zone(lab, hot, cold, value):
    lab.table("hot", rows=ROWS)
    lab.table("cold", rows=ROWS)
    guards = lab.publish(lab.config(value=value, where=(hot, cold))).predicates()
    for table, guard in guards.items():
        lab.sql(f"ALTER TABLE {table} DELETE WHERE NOT ifNull({guard}, 0)", mutations_sync="1")
        assert 0 < int(lab.sql(f"SELECT count() FROM {table}")) < 1500
    for zone in ("Europe/Berlin", "Pacific/Auckland", "America/Lima"):
        assert (
            lab.sql("SELECT count(), uniqExact(id) FROM t", session_timezone=zone) == "1500\t1500\n"
        )


@pytest.mark.parametrize(
    ("hot", "cold", "complaint"),
    [
        ("day >= {w}", "day <= {w}", "hot and cold overlap. A row with day = 2025-07-01 "),
        ("day > {w}", "day < {w}", "gap. A row with day = 2025-07-01 "),
        ("day >= {w}", "day < {w} AND toDayOfYear(day) != 366", "gap. A row with day = 1972-12-31"),
        ("at > {w}", "at < {w}", "gap. A row with at = 2025-07-01 00:00:00 "),
        ("fine >= {w}", "fine <= {w}", "overlap. A row with fine = 2025-07-01 00:00:00.000"),
        ("maybe >= 5", "maybe < 5", "gap. A row with maybe = NULL .* IS NULL"),
        ("score >= 5", "score < 5", "gap. A row with score = nan"),
        ("id % 16 < 4", "id % 16 > 4", "gap. A row with id = 4 "),
        ("id % 16 < 4", "id % 8 >= 3 OR id % 16 >= 4", "overlap. A row with id = 3 "),
        ("region = 'eu'", "region IN ('us', 'asia')", "gap"),
        ("region LIKE 'e%'", "region != 'eu'", "overlap"),
        ("day >= {w} AND region = 'eu'", "day < {w}", "gap"),
        ("has(list, 0)", "length(list) < 2", "overlap"),
        ("dya >= {w}", "day < {w}", "ClickHouse refuses it: .*dya"),
        ("day >= {w}", "region", "ClickHouse refuses it"),
        ("id >= {w}", "id < {w}", "w: 2025-07-01 is not a number"),
    ],
)
def test_overlaps_and_gaps_are_refused(lab, hot, cold, complaint):
    for table in ("hot", "cold"):
        lab.table(table, "1" if "list" in hot else "0", rows=ROWS)
    with pytest.raises(HybridError, match=complaint):
        lab.publish(lab.config(where=(hot, cold)))
    assert lab.sql("SHOW TABLES") == "cold\nhot\n"


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("Date32", "1950-01-01"),
        ("DateTime('Asia/Kathmandu')", "2025-07-01 10:11:12"),
        ("DateTime64(9)", "2025-07-01 10:11:12.123456789"),
        ("Int64", "-77777"),
        ("UInt128", str(2**100)),
        ("Decimal(9, 2)", "1.25"),
        ("LowCardinality(String)", "eu"),
        ("FixedString(2)", "eu"),
        ("Enum8('eu' = 1, 'us' = 2)", "us"),
        ("UUID", "00112233-4455-6677-8899-aabbccddeeff"),
        ("IPv4", "10.1.2.3"),
    ],
)
def test_the_boundary_itself_is_judged_for_each_type(lab, kind, value):
    for table in ("hot", "cold"):
        lab.sql(f"CREATE TABLE {table} (key {kind}) ENGINE = MergeTree ORDER BY key")
    for where, fault in [
        (("key > {w}", "key < {w}"), "gap"),
        (("key >= {w}", "key <= {w}"), "overlap"),
    ]:
        with pytest.raises(HybridError, match=fault):
            lab.publish(lab.config(value=value, where=where))
    assert lab.publish(lab.config(value=value, key="key")).watermarks["w"].value == value


def test_a_gap_may_be_meant_but_an_overlap_never(lab):
    lab.overlapping()
    with pytest.raises(HybridError, match="overlap"):
        lab.publish(lab.config(where=("day >= {w}", "day <= {w}"), allow_gaps=True))
    lab.publish(lab.config(where=("day > {w}", "day < {w}"), allow_gaps=True))
    assert lab.sql("SELECT count() FROM t") == "3640\n"


def test_predicates_on_a_column_and_on_what_it_derives_from(lab):
    lab.table("hot", rows=ROWS)
    lab.table("cold", rows=ROWS)
    where = "day >= {w}", "at < '2025-07-01 00:00:00'"
    with pytest.raises(HybridError, match=re.compile("overlap|gap")):
        lab.publish(lab.config(where=where))
    lab.publish(lab.config(where=where, derived={"day": "toDate(at)"}))
    assert lab.sql("SELECT count() FROM t") == "1500\n"
