"""Computed columns, and columns that come and go while the proxy runs."""

import datetime as dt

import pyarrow as pa
import pytest
from pyiceberg.types import ListType, LongType, StringType

from hybridproxy.errors import HybridError
from tests.tables.lab import WHOLE

COMPUTED = """(
    at DateTime COMMENT 'it''s when', id UInt64,
    day Date MATERIALIZED toDate(at), month UInt8 MATERIALIZED toYYYYMM(at),
    stamp String MATERIALIZED toString(at), loaded Date MATERIALIZED today(),
    twice UInt64 ALIAS id * 2, hour DateTime ALIAS toStartOfHour(at),
    label String DEFAULT concat(stamp, '/', toString(twice)), seen DateTime DEFAULT at + 60
) ENGINE = MergeTree ORDER BY id"""
LATE = dt.datetime(2025, 3, 31, 22, 30, tzinfo=dt.UTC)


def names(served):
    return [column.name for column in served.table.columns]


@pytest.mark.parametrize("stored", [{}, {"day": [dt.date(2025, 4, 1)]}], ids=["absent", "stored"])
def test_alias_and_materialized_columns_are_as_in_the_plain_table(lab, stored):
    for table in ("hot", "plain"):
        lab.sql(f"CREATE TABLE {table} {COMPUTED}")
        lab.sql(f"INSERT INTO {table} (at, id) VALUES ('2025-08-01 10:10:00', 1)")
    lab.sql(f"INSERT INTO plain (at, id) VALUES ({int(LATE.timestamp())}, {2**64 - 1})")
    lab.lake(pa.table({"at": [LATE], "id": [-1], **stored}))
    table = lab.publish(lab.config(None)).to_table()
    assert table.derived == {
        "day": "toDate(at)",
        "stamp": "toString(at)",
        "twice": "id * 2",
        "hour": "toStartOfHour(at)",
    }
    for query in (
        "DESCRIBE {}",
        "SELECT * FROM {} ORDER BY id FORMAT TSVWithNamesAndTypes",
        "SELECT day, month, stamp, twice, hour FROM {} ORDER BY id FORMAT TSVWithNamesAndTypes",
        "SELECT id FROM {} WHERE day = '2025-04-01' AND twice > 5",
    ):
        assert lab.sql(query.format("t")) == lab.sql(query.format("plain"))


def test_a_segment_predicate_may_use_an_alias_column(lab):
    for table in ("hot", "cold"):
        lab.table(table)
    lab.sql("ALTER TABLE hot ADD COLUMN month UInt32 ALIAS toYYYYMM(day)")
    lab.publish(lab.config(key="month", value="202507"))
    assert lab.total() == WHOLE


def test_derived_must_name_a_column_and_compile(lab):
    lab.overlapping()
    for derived, complaint in [({"dya": "1"}, "no column dya"), ({"day": "f(id)"}, "refuses it")]:
        with pytest.raises(HybridError, match=complaint):
            lab.publish(lab.config(derived=derived))


def test_an_added_column_reads_as_its_default_in_old_rows(lab):
    lab.table("hot")
    lake = lab.lake(lab.days("day < '2025-06-01'"))
    served = lab.serve(lab.config(None, "2025-06-01"))
    columns = {
        "plain": "UInt8",
        "next": "UInt64 DEFAULT id + 1",
        "maybe": "Nullable(String) DEFAULT 'old'",
        "list": "Array(Int64) DEFAULT [7]",
        "kind": "Enum8('b' = 2, 'a' = 1)",
    }
    lab.sql("ALTER TABLE hot " + ", ".join(f"ADD COLUMN {n} {t}" for n, t in columns.items()))
    served.until(lambda: "kind" in names(served))
    query = "SELECT * FROM {} ORDER BY id"
    assert lab.sql(query.format("t")) == lab.sql(query.format("hot"))

    # Once Iceberg has the columns, its old files hold NULL in them. New files hold true values.
    with lake.update_schema() as schema:
        for name, kind in [("plain", LongType()), ("next", LongType()), ("kind", StringType())]:
            schema.add_column(name, kind)
        schema.add_column("maybe", StringType())
        schema.add_column("list", ListType(99, LongType(), element_required=False))
    lab.sql(
        "ALTER TABLE hot UPDATE plain = 5, next = 0, maybe = NULL, list = [], kind = 'b' "
        "WHERE toMonth(day) = 6",
        mutations_sync="1",
    )
    lake.append(
        lab.arrow(
            "SELECT day, toInt64(id) AS id, toInt64(plain) AS plain, toInt64(next) AS next, "
            "toString(kind) AS kind, maybe, list FROM hot WHERE toMonth(day) = 6"
        )
    )
    served.edit(w="2025-07-01")
    served.publishes(w="2025-07-01")
    assert lab.sql(query.format("t")) == lab.sql(query.format("hot"))


def test_dropped_and_retyped_columns_follow_too(lab):
    lab.overlapping()
    for table in ("hot", "cold"):
        lab.sql(f"ALTER TABLE {table} ADD COLUMN old UInt8 DEFAULT 0")
        lab.sql(f"ALTER TABLE {table} MATERIALIZE COLUMN old", mutations_sync="1")
    served = lab.serve(lab.config())
    assert [segment.direct for segment in served.table.segments] == [True, True]
    lab.sql("ALTER TABLE hot MODIFY COLUMN old String DEFAULT ''")
    served.until(lambda: served.table.columns[-1].type == "String")
    assert lab.sql("SELECT DISTINCT old FROM t FORMAT CSV") == '"0"\n'
    assert not served.table.segments[1].direct
    lab.sql("ALTER TABLE hot DROP COLUMN old")
    served.until(lambda: names(served) == ["day", "id"])
    assert lab.total() == WHOLE


def test_a_source_that_keeps_a_columns_old_name_keeps_its_values(lab):
    lab.overlapping()
    for table in ("hot", "cold"):
        lab.sql(f"ALTER TABLE {table} ADD COLUMN old UInt8 DEFAULT 1")
    lab.sql("ALTER TABLE hot RENAME COLUMN old TO new", mutations_sync="1")
    lab.sql("ALTER TABLE hot MODIFY COLUMN new DEFAULT 2, ADD COLUMN old UInt8 DEFAULT 3")
    lab.publish(lab.config())
    assert lab.sql("SELECT DISTINCT new, old FROM t WHERE day < '2025-02-01'") == "1\t3\n"


def test_a_source_shows_no_values_that_were_dropped_from_the_hot_table(lab):
    def old_rows_after(*changes):
        for change in changes:
            lab.sql(f"ALTER TABLE {change}", mutations_sync="1")
        lab.publish(lab.config())
        return lab.sql("SELECT DISTINCT v FROM t WHERE day < '2025-02-01'")

    lab.overlapping()
    assert old_rows_after("hot ADD COLUMN v UInt8", "cold ADD COLUMN v UInt8 DEFAULT 1") == "1\n"
    assert old_rows_after("hot DROP COLUMN v", "hot ADD COLUMN v UInt8 DEFAULT 2") == "2\n"
    assert old_rows_after("cold DROP COLUMN v", "cold ADD COLUMN v UInt8 DEFAULT 3") == "3\n"
    assert old_rows_after("cold CLEAR COLUMN v", "cold UPDATE v = 4 WHERE 1") == "4\n"
    assert old_rows_after("hot CLEAR COLUMN v") == "4\n"
    assert old_rows_after("hot CLEAR COLUMN v") == "2\n"


def test_a_type_that_is_not_utf_8_is_refused_by_its_column(lab):
    lab.overlapping()
    lab.sql(r"ALTER TABLE hot ADD COLUMN odd Enum8('\xff' = 1)")
    with pytest.raises(HybridError, match="column odd is not valid UTF-8"):
        lab.publish(lab.config())


def test_a_column_added_behind_a_table_function_appears(lab):
    lab.overlapping()
    config = lab.config()
    address = f"127.0.0.1:{lab.stack.initiator.tcp_port}"
    config["tables"][str(lab.name)]["segments"][0]["source"] = (
        f"remote('{address}', {lab.database}.hot)"
    )
    served = lab.serve(config)
    lab.sql("ALTER TABLE hot ADD COLUMN note String DEFAULT 'n'")
    served.until(lambda: "note" in names(served))
    assert lab.sql("SELECT note, count() FROM t GROUP BY note") == "n\t3650\n"
