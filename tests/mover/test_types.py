"""Values survive the way to Iceberg and back, and other engines read them truly."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hybridproxy.embedded import sample
from tests.mover.tiering import Tiering
from tests.support.duck import duck
from tests.support.proxy import proxy

# Each type with its extremes, as text.
TYPES = {
    "Bool": ["true", "false"],
    "Int8": ["-128", "127"],
    "UInt8": ["255", "0"],
    "Int64": ["-9223372036854775808", "9223372036854775807"],
    "UInt64": ["18446744073709551615", "9223372036854775808"],
    "Nullable(UInt64)": ["NULL", "18446744073709551615"],
    "Int128": ["'-170141183460469231731687303715884105728'", "0"],
    "UInt256": [f"'{2**256 - 1}'", "1"],
    "Float32": ["nan", "-inf"],
    "Float64": ["-0.0", "nan"],
    "Nullable(Float64)": ["NULL", "5e-324"],
    "BFloat16": ["1.5", "-2"],
    "Decimal(9, 2)": ["'-9999999.99'", "0.29"],
    "Decimal(38, 10)": [f"'{'9' * 28}.{'9' * 10}'", "0"],
    "Decimal(76, 30)": [f"'-{'9' * 46}.{'9' * 30}'", "1.5"],
    "Date32": ["'1900-01-01'", "'2299-12-31'"],
    "Nullable(Date)": ["NULL", "'2149-06-06'"],
    "DateTime": ["0", "4294967295"],
    "DateTime('America/New_York')": ["1762061400", "1762065000"],
    "DateTime64(3)": ["'1900-01-01 12:00:00.001'", "'2299-12-30 23:59:59.999'"],
    "DateTime64(9, 'UTC')": ["'1900-01-01 00:00:00.000000001'", "'2262-04-11 23:47:16.854775807'"],
    "Nullable(DateTime64(7))": ["NULL", "'2025-01-01 00:00:00.1234567'"],
    "Enum8('' = -1, 'it\\'s' = 5, '5' = 7)": ["-1", "7"],
    "UUID": ["'ffffffff-0000-1111-2222-333344445555'", "'00000000-0000-0000-0000-000000000001'"],
    "IPv4": ["'255.255.255.255'", "'0.0.0.1'"],
    "IPv6": ["'::ffff:1.2.3.4'", "'2001:db8::1'"],
    "String": ["unhex('ff00fe')", "'é'"],
    "FixedString(3)": ["unhex('00ff00')", "'a'"],
    "LowCardinality(Nullable(String))": ["NULL", "''"],
    "Array(Array(Nullable(UInt64)))": ["[[], [NULL, 18446744073709551615]]", "[]"],
    "Array(DateTime)": ["[0, 1762061400]", "[]"],
    "Array(LowCardinality(String))": ["['a', unhex('ff')]", "[]"],
    "Map(String, UInt64)": ["map('b', 18446744073709551615, 'a', 1, 'b', 2)", "map()"],
    "Map(UInt8, Array(UUID))": ["map(1, ['ffffffff-0000-1111-2222-333344445555'])", "map(2, [])"],
    "Tuple(UInt64, String)": ["(1, 'a')", "(18446744073709551615, '')"],
    "Array(Tuple(`a b` IPv4, c Nullable(Int8)))": ["[('1.2.3.4', NULL)]", "[]"],
    "JSON(n UInt8)": ["""'{"n":1,"a":{"b":1.0,"c":[1,"x"]}}'""", "'{}'"],
    "Dynamic": ["1.0::Float32", "NULL"],
    "Array(Variant(String, UInt8))": ["['1', NULL]", "[]"],
    "Time": ["'-100:00:01'", "0"],
    "Polygon": ["[[(1, 2), (3, 4)]]", "[]"],
    "SimpleAggregateFunction(sum, UInt64)": ["18446744073709551615", "0"],
}


@pytest.mark.slow
def test_every_type_reads_back_unchanged(tiering):
    columns = ", ".join(f"c{index} {kind}" for index, kind in enumerate(TYPES))
    table = tiering(columns=f"day Date, id UInt64, {columns}")
    for row in (0, 1):
        values = ", ".join(extremes[row] for extremes in TYPES.values())
        table.insert(f"('2025-01-0{row + 1}', {row}, {values})", shard=row)
    table.move("2025-02-01")
    table.trim()
    table.assert_right()
    column = {kind: f"c{index}" for index, kind in enumerate(TYPES)}
    json, nanos = column["JSON(n UInt8)"], column["DateTime64(9, 'UTC')"]
    table.assert_right(f"dynamicType({column['Dynamic']}), JSONAllPathsWithTypes({json})")
    others_read = table.iceberg().scan().to_arrow().sort_by("id")
    assert others_read[json][0].as_py() == '{"a":{"b":1,"c":[1,"x"]},"n":1}'
    assert others_read[nanos][1].as_py().year == 2262


@pytest.mark.slow
def test_every_type_is_unchanged_by_a_compaction_and_a_delete(tiering):
    columns = ", ".join(f"c{index} {kind}" for index, kind in enumerate(TYPES))
    table = tiering(columns=f"day Date, id UInt64, {columns}", cluster="")
    for row in (0, 1, 2):
        values = ", ".join(extremes[row % 2] for extremes in TYPES.values())
        table.insert(f"('2025-01-0{row + 1}', {row}, {values})")
    table.move("2025-01-02")
    table.move("2025-02-01")
    assert "compacted 2 files" in table.run("maintain")
    table.run("delete", "--where", "id = 2")
    table.sql(f"DELETE FROM {table.plain} WHERE id = 2")
    assert "2 rows" in table.trim()
    table.assert_right()


@pytest.mark.slow
def test_odd_names_and_computed_columns(tiering):
    table = tiering(
        columns="day Date, id UInt64, `it's a \\`name\\` {0}` String, n Nested(a UInt8, b String), "
        "twice UInt64 MATERIALIZED id * 2, thrice UInt64 ALIAS id * 3"
    )
    table.insert("('2025-01-01', 4, 'x', [1, 2], ['a', 'b'])")
    table.move("2025-02-01")
    table.insert("('2025-01-01', 4, 'x', [1, 2], ['a', 'b'])")
    table.move("2025-02-01")
    table.trim()
    table.assert_right("*, twice, thrice")
    table.insert("('2025-01-02', 5, 'y', [], [])")
    table.move("2025-02-01")
    table.trim()
    table.run("maintain")
    table.run("delete", "--where", "thrice = 15 AND twice = 10")
    table.sql(f"DELETE FROM {table.plain} WHERE id = 5")
    table.assert_right("*, twice, thrice")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "value", "said"),
    [
        ("String", "unhex('ff')", r"'\xff', which is not UTF-8"),
        ("DateTime64(3)", "fromUnixTimestamp64Milli(1735689600000000)", "1735689600000 seconds"),
        ("Date32", "toDate32(0) + 5000000", "5000000 days"),
        ("Array(Decimal(10, 2))", "[toDecimal64(1234567890123, 2)]", "out of the range"),
    ],
)
def test_a_value_that_does_not_fit_is_named_with_its_row(tiering, kind, value, said):
    table = tiering(columns=f"day Date, id UInt64, odd {kind}", cluster="")
    table.fill("(day, id) SELECT toDate('2025-01-01') + number, number FROM numbers(90)")
    table.move("2025-02-01")
    table.fill(f"SELECT '2025-02-02', 777, {value}")
    refusal = table.move("2025-03-01", fails=True)
    assert "Column odd of" in refusal
    assert "The row with day = '2025-02-02' AND id = 777" in refusal
    assert said in refusal
    table.assert_right()
    assert sorted(table.stored_files()) == sorted(table.data_files())


@pytest.mark.slow
def test_odd_indexes_names_times_and_partition_keys_move(tiering):
    table = tiering(
        cluster="",
        columns="day Date, n Int32, tenant Nullable(Date), failed Bool, flags Map(String, Bool), "
        "at DateTime64(3, 'Asia/Kolkata'), _file String, day_month UInt8, "
        "INDEX by_failure (failed, flags) TYPE set(2)",
        engine="MergeTree PARTITION BY (n % 200, tenant) ORDER BY day "
        "SETTINGS allow_nullable_key = 1",
    )
    rest = "true, {'a': false}, '0001-01-01 00:00:00', 'a.csv', 1"
    keys = ["-199, '2020-01-01'", "57, '2020-01-01'", "-3, NULL", "4, NULL"]
    table.insert(", ".join(f"('2025-01-05', {key}, {rest})" for key in keys))
    table.move("2025-02-01")
    assert "4 rows" in table.trim()
    table.assert_right()


@pytest.mark.parametrize("column", ["_path String", "_part String ALIAS 'a'"])
def test_a_column_that_hides_a_virtual_one_is_refused(tiering, column):
    table = tiering(columns=f"day Date, id UInt64, {column}", cluster="")
    assert f"its column {column.split()[0]} hides" in table.move("2025-02-01", fails=True)


@pytest.mark.slow
def test_the_iceberg_schema_follows_the_hot_table(tiering):
    table = tiering(columns="day Date, id UInt64, small UInt8").fill(
        "SELECT toDate('2025-01-01') + number, number, number FROM numbers(120)"
    )
    table.move("2025-02-10")
    table.alter("ADD COLUMN plan String DEFAULT 'free'")
    table.alter("ADD COLUMN tags Array(UInt64)")
    table.alter("ADD COLUMN score Nullable(UInt8) DEFAULT 7")
    table.alter("MODIFY COLUMN small Nullable(Int64)")
    table.insert(
        "('2025-02-20', 1, 5000000000, 'pro', [1], NULL), ('2025-02-21', 1, NULL, '', [], 1)"
    )
    assert "late rows carried" not in table.move("2025-03-01")
    table.assert_right()
    table.alter("DROP COLUMN small")
    table.move("2025-04-01")
    table.trim()
    table.assert_right()
    assert table.iceberg().scan(row_filter="plan = 'pro'").count() == 1


@pytest.fixture(scope="module")
def events(nodes):
    sample.load_mergetree(nodes[:1], "db.model", 24)
    columns = nodes[0].sql(
        "SELECT name, type FROM system.columns WHERE table = 'model' FORMAT TSVRaw"
    )
    table = Tiering(
        nodes,
        "sample",
        columns=columns.strip().replace("\n", ", "),
        engine="MergeTree PARTITION BY toYYYYMM(event_date) ORDER BY (event_time, user_id)",
        key="event_date",
    ).create()
    select = f"SELECT * REPLACE (65535 AS status) FROM {sample.events(24_000)}"
    table.fill(select, by="user_id").move("2025-07-01")
    table.cold = f"{table.plain} WHERE event_date < '2025-07-01'"
    return table


def test_files_carry_field_ids_and_pyiceberg_scans_every_row(events):
    """Altinity/ClickHouse#2161"""

    def ids(field):
        yield int(field.metadata[b"PARQUET:field_id"])
        if pa.types.is_map(field.type):
            yield from (*ids(field.type.key_field), *ids(field.type.item_field))
        elif pa.types.is_list(field.type):
            yield from ids(field.type.value_field)

    iceberg = events.iceberg()
    for path in events.data_files():
        found = [each for field in pq.read_schema(path) for each in ids(field)]
        assert sorted(found) == list(range(1, iceberg.schema().highest_field_id + 1))
    assert len(iceberg.scan().to_arrow()) == int(events.sql(f"SELECT count() FROM {events.cold}"))


def test_narrow_unsigned_columns_are_stored_signed_and_wider(events):
    """apache/iceberg-python#2791"""
    rows = pq.read_table(events.data_files()[-1])
    assert (rows["status"].type, rows["duration_ms"].type) == (pa.int32(), pa.int64())
    assert rows["event_time"].to_pylist() == sorted(rows["event_time"].to_pylist())
    scanned = events.iceberg().scan().to_arrow()
    assert max(scanned["status"].to_pylist()) == 65535
    assert max(scanned["duration_ms"].to_pylist()) == 4_000_000_000


def test_uuids_read_the_same_everywhere(events):
    """apache/iceberg-python#855"""
    select = "SELECT session_id FROM {} ORDER BY toString(session_id)"
    expected = events.sql(select.format(events.cold))
    assert sorted(events.iceberg().scan().to_arrow()["session_id"].to_pylist()) == expected.split()
    with proxy(events.config(), events.folder) as hybrid:
        assert hybrid.sql(select.format(events.cold.replace(events.plain, events.name))) == expected


def test_duckdb_gets_the_same_sums(events):
    sums = "count(*), sum({}), sum(status), sum(duration_ms), sum(revenue), sum(score), sum({})"
    theirs = sums.format("user_id", "len(tags) + epoch(event_time)::BIGINT")
    ours = sums.format("toUInt128(user_id)", "length(tags) + toUInt32(event_time)")
    metadata = events.iceberg().metadata_location.removeprefix("file://")
    found = duck().execute(f"SELECT {theirs} FROM iceberg_scan(?)", [metadata]).fetchone()
    expected = events.sql(f"SELECT {ours} FROM {events.cold}")
    assert list(map(Decimal, found)) == list(map(Decimal, expected.split()))
