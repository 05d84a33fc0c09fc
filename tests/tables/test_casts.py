"""Whatever way a writer stored a column, it reads back as the plain table has it."""

import datetime as dt
import ipaddress
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest

from hybridproxy.errors import HybridError
from hybridproxy.tables.validate.checksum import row_hash

UTC = dt.UTC
LATE = dt.datetime(2025, 3, 31, 22, 30, tzinfo=UTC)  # April in Berlin
ID = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")
BIG = 2**127 - 1
ENUM = "Enum8('z' = 1, 'a' = 2)"
STAMP = pa.timestamp("us", "UTC")
AT = "toDateTime64('2025-03-31 22:30:00', 9, 'UTC')"

# The hot type, how Iceberg stores it, the stored value, and that value in SQL.
CASES = [
    ("UInt8", pa.int32(), 255, "255"),
    ("UInt16", pa.int32(), 65535, "65535"),
    ("UInt32", pa.int64(), 4_000_000_000, "4000000000"),
    ("UInt64", pa.int64(), -1, "18446744073709551615"),
    ("UInt64", pa.decimal128(20, 0), Decimal(2**64 - 1), "18446744073709551615"),
    ("Int128", pa.int64(), -5, "-5"),
    ("Int128", pa.string(), str(BIG), f"'{BIG}'"),
    ("Int128", pa.binary(16), BIG.to_bytes(16, "little"), f"'{BIG}'"),
    ("UInt256", pa.string(), str(2**256 - 1), f"'{2**256 - 1}'"),
    ("Int256", pa.binary(32), (-BIG).to_bytes(32, "little", signed=True), f"'{-BIG}'"),
    ("Decimal(76, 3)", pa.string(), f"{10**60}.125", f"'{10**60}.125'"),
    ("Decimal(76, 3)", pa.binary(32), (1125).to_bytes(32, "little"), "'1.125'"),
    ("Decimal(9, 2)", pa.decimal128(38, 9), Decimal("-1.25"), "'-1.25'"),
    ("Decimal(18, 2)", pa.float64(), 0.29, "'0.29'"),
    ("Float32", pa.float32(), float("nan"), "nan"),
    ("Bool", pa.bool_(), True, "true"),
    ("UInt8", pa.bool_(), True, "1"),
    ("Date", pa.date32(), dt.date(2149, 6, 6), "'2149-06-06'"),
    ("Date32", pa.date32(), dt.date(1900, 1, 1), "'1900-01-01'"),
    ("DateTime", STAMP, LATE, AT),
    ("DateTime", pa.timestamp("us"), LATE.replace(tzinfo=None), AT),
    ("DateTime", pa.int64(), int(LATE.timestamp()), AT),
    ("DateTime('Asia/Tokyo')", STAMP, LATE, AT),
    ("DateTime64(3)", STAMP, LATE, AT),
    ("DateTime64(6)", STAMP, LATE, AT),
    ("DateTime64(6, 'Asia/Tokyo')", STAMP, LATE, AT),
    ("DateTime64(9)", pa.int64(), 1743460200123456789, f"addNanoseconds({AT}, 123456789)"),
    ("DateTime64(7, 'UTC')", pa.int64(), 17434602001234567, f"addNanoseconds({AT}, 123456700)"),
    (ENUM, pa.string(), "a", "'a'"),
    (ENUM, pa.int32(), 2, "'a'"),
    ("UUID", pa.uuid(), ID.bytes, f"'{ID}'"),
    ("UUID", pa.string(), str(ID), f"'{ID}'"),
    ("UUID", pa.binary(16), ID.bytes, f"'{ID}'"),
    ("IPv4", pa.int64(), 0xFF020304, "'255.2.3.4'"),
    ("IPv4", pa.string(), "1.2.3.4", "'1.2.3.4'"),
    ("IPv6", pa.binary(16), ipaddress.ip_address("2001:db8::1").packed, "'2001:db8::1'"),
    ("IPv6", pa.string(), "2001:db8::1", "'2001:db8::1'"),
    ("String", pa.binary(), b"\xff\x00\xfe", "unhex('ff00fe')"),
    ("FixedString(3)", pa.binary(), b"a\x00\x00", "'a'"),
    ("LowCardinality(String)", pa.string(), "é", "'é'"),
    ("SimpleAggregateFunction(max, UInt32)", pa.int64(), 7, "7"),
    ("SimpleAggregateFunction(max, DateTime)", STAMP, LATE, AT),
]
NULLABLE = [
    (f"Nullable({kind})", *rest) for kind, *rest in CASES if not kind.startswith(("Low", "Simple"))
] + [("LowCardinality(Nullable(String))", pa.string(), "x", "'x'")]
LISTS = [
    (f"Array({kind})", pa.list_(stored), [value], f"[CAST({sql} AS {kind})]")
    for kind, stored, value, sql in CASES[:-2]
    if stored != pa.uuid()  # which Arrow cannot put in a list
]
NESTED = [
    ("Array(Nullable(UInt64))", pa.list_(pa.int64()), [-1, None], "[18446744073709551615, NULL]"),
    ("Array(Array(IPv4))", pa.list_(pa.list_(pa.int64())), [[1], []], "[['0.0.0.1'], []]"),
    (f"Map({ENUM}, IPv4)", pa.map_(pa.string(), pa.int64()), [("a", 1)], "map('a', '0.0.0.1')"),
    ("Map(String, DateTime64(6))", pa.map_(pa.string(), STAMP), [("a", LATE)], f"map('a', {AT})"),
    (
        "Tuple(at DateTime, ok Bool, `later one` UInt8)",
        pa.struct([("ok", pa.bool_()), ("at", STAMP)]),
        {"ok": True, "at": LATE},
        f"({AT}, true, 0)",
    ),
    (
        "Array(Tuple(UInt8, UUID))",
        pa.list_(pa.struct([("1", pa.int32()), ("2", pa.string())])),
        [{"1": 1, "2": str(ID)}],
        f"[(1, '{ID}')]",
    ),
    ("JSON", pa.string(), '{"a":1}', """'{"a":1}'"""),
    ("Point", pa.struct([("x", pa.float64()), ("y", pa.float64())]), {"x": 1, "y": 2}, "(1, 2)"),
]
DAY = dt.date(2025, 1, 1)


def same(lab, query, **params):
    typed = f"{query} FORMAT TSVWithNamesAndTypes"
    hybrid, plain = (
        lab.stack.initiator.request(typed.replace("$T", name), {"database": lab.database, **params})
        for name in ("t", "plain")
    )
    assert (hybrid.status, plain.status) == (200, 200), hybrid.text + plain.text
    assert hybrid.text.split("\t") == plain.text.split("\t")
    assert hybrid.body == plain.body


def load(lab, cases, nullable):
    """Row 1 has the values. If the file's columns are optional, row 2 has NULL in each."""
    columns = ", ".join(f"c{i} {case[0]}" for i, case in enumerate(cases))
    values = ", ".join(f"CAST({case[3]} AS {case[0]})" for case in cases)
    for table in ("hot", "plain"):
        lab.sql(
            f"CREATE TABLE {table} (day Date, id UInt8, {columns}) ENGINE = MergeTree ORDER BY id"
        )
        lab.sql(f"INSERT INTO {table} SELECT '2025-12-01', 0, {values}")
    lab.sql(f"INSERT INTO plain SELECT '{DAY}', 1, {values}")
    count = 1 + nullable
    if nullable:
        lab.sql(f"INSERT INTO plain (day, id) VALUES ('{DAY}', 2)")
    fields = [pa.field(f"c{i}", case[1], nullable) for i, case in enumerate(cases)]
    arrays = [pa.array([case[2], None][:count], case[1]) for case in cases]
    schema = pa.schema([("day", pa.date32()), ("id", pa.int32()), *fields])
    lab.lake(pa.table([[DAY] * count, [1, 2][:count], *arrays], schema=schema))
    return lab.publish(lab.config(None))


@pytest.mark.parametrize("nullable", [False, True], ids=["required", "optional"])
@pytest.mark.parametrize("cases", [CASES, NULLABLE, LISTS, NESTED], ids=lambda cases: cases[0][0])
def test_names_types_and_values(lab, cases, nullable):
    definition = load(lab, cases, nullable)
    texts = ", ".join(f"toString(c{i})" for i in range(len(cases)))
    for zone in ({}, {"session_timezone": "America/Lima"}):
        same(lab, "SELECT * FROM $T ORDER BY id", **zone)
        same(lab, f"SELECT {texts} FROM $T ORDER BY id", **zone)
        cold_alone = "SELECT * FROM {} WHERE id > 0 ORDER BY id FORMAT TSVWithNamesAndTypes"
        replies = [
            lab.stack.initiator.request(cold_alone.format(f"{lab.database}.{table}"), zone).body
            for table in ("t__cold", "plain")
        ]
        assert replies[0] == replies[1]
    same(lab, f"SELECT {row_hash(definition.columns)} FROM $T ORDER BY id")
    assert lab.sql("DESCRIBE t") == lab.sql("DESCRIBE plain")


@pytest.mark.slow
def test_a_filter_on_any_column_finds_its_row(lab):
    load(lab, CASES, nullable=True)
    for index, (kind, _, _, value) in enumerate(CASES):
        for operator in ("=", ">=", "!="):
            same(lab, f"SELECT count() FROM $T WHERE c{index} {operator} CAST({value} AS {kind})")


def test_file_statistics_hide_no_row(lab):
    columns = "(day Date, id UInt64, f Float64, e Enum8('z' = 1, 'a' = 2), n Int128)"
    for table in ("hot", "plain"):
        lab.sql(f"CREATE TABLE {table} {columns} ENGINE = MergeTree ORDER BY tuple()")
    lab.sql(
        f"INSERT INTO plain VALUES ('{DAY}', {2**64 - 3}, 1, 'z', 9), ('{DAY}', 7, nan, 'a', 100)"
    )
    rows = {"id": [-3, 7], "f": [1.0, float("nan")], "e": ["z", "a"], "n": ["9", "100"]}
    lab.lake(pa.table({"day": [DAY] * 2, **rows}))
    lab.publish(lab.config(None))
    for condition in ("id > 100", "id < 8", "NOT f < 5", "f != 1", "e > 'z'", "n > 10", "n < 10"):
        assert lab.sql(f"SELECT count() FROM t WHERE {condition}") == "1\n", condition


@pytest.mark.parametrize(
    "kind", ["Date", "DateTime", "DateTime64(3)", "DateTime64(6)", "Nullable(DateTime64(6))"]
)
def test_casts_keep_file_pruning(lab, kind):
    lab.sql(f"CREATE TABLE hot (day Date, id Int64, at {kind}) ENGINE = MergeTree ORDER BY id")
    months = [dt.datetime(2025, month, 15, tzinfo=UTC) for month in (1, 2, 3)]
    files = [
        pa.table({"day": [DAY], "id": [1], "at": [month.date() if kind == "Date" else month]})
        for month in months
    ]
    table = lab.lake(files[0])
    for rows in files[1:]:
        table.append(rows)
    lab.publish(lab.config(None))
    assert lab.sql("SELECT sum(id) FROM t WHERE at >= '2025-03-01'", query_id=lab.database) == "1\n"
    assert lab.logged("ProfileEvents['IcebergMinMaxIndexPrunedFiles']", lab.database) == "2\n"


def test_aggregate_states_stored_as_binary_merge_exactly(lab):
    states = {
        "u": ("uniq, UInt64", "uniqState(number)", "uniqMerge(u)"),
        "a": ("avg, UInt64", "avgState(number)", "avgMerge(a)"),
        "q": (
            "quantilesExact(0.5), UInt64",
            "quantilesExactState(0.5)(number)",
            "quantilesExactMerge(0.5)(q)",
        ),
        "m": (
            "sumMap, Array(UInt8), Array(UInt64)",
            "sumMapState([toUInt8(number % 3)], [number])",
            "sumMapMerge(m)",
        ),
    }
    columns = ", ".join(f"{name} AggregateFunction({state[0]})" for name, state in states.items())
    for table in ("hot", "plain"):
        lab.sql(
            f"CREATE TABLE {table} (day Date, {columns}) ENGINE = AggregatingMergeTree ORDER BY day"
        )
    made = ", ".join(state[1] for state in states.values())
    lab.sql(
        f"INSERT INTO plain SELECT toDate('{DAY}') + number % 365 AS d, {made} "
        "FROM numbers(9999) GROUP BY d"
    )
    lab.sql("INSERT INTO hot SELECT * FROM plain WHERE day >= '2025-07-01'")
    as_bytes = ", ".join(f"hex(CAST(p.{name} AS String)) AS {name}" for name in states)
    rows = lab.arrow(f"SELECT day, {as_bytes} FROM plain AS p WHERE day < '2025-07-01'").to_pydict()
    lab.lake(pa.table(rows | {name: list(map(bytes.fromhex, rows[name])) for name in states}))
    lab.publish(lab.config(None))
    merged = ", ".join(state[2] for state in states.values())
    same(lab, f"SELECT toDayOfWeek(day) AS d, {merged} FROM $T GROUP BY d ORDER BY d")


def test_a_nested_column_reads_from_a_list_of_structs(lab):
    lab.sql(
        "CREATE TABLE hot (day Date, n Nested(a UInt8, b String)) ENGINE = MergeTree ORDER BY day"
    )
    lab.lake(pa.table({"day": [DAY], "n": [[{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]]}))
    lab.publish(lab.config(None))
    assert lab.sql("SELECT n.a, n.b FROM t ARRAY JOIN n") == "1\tx\n2\ty\n"


def test_columns_match_by_name_between_mergetree_tables(lab):
    lab.sql(
        "CREATE TABLE hot (day Date, e Enum8('a' = 1, 'b' = 2), at DateTime) "
        "ENGINE = MergeTree ORDER BY day"
    )
    lab.sql(
        "CREATE TABLE cold (extra UInt8, at DateTime('Asia/Tokyo'), "
        "e Enum16('b' = 1, 'a' = 2), day Date) "
        "ENGINE = MergeTree ORDER BY day AS SELECT 1, 0, 'b', '2025-01-01'"
    )
    lab.publish(lab.config())
    assert lab.sql("SELECT * FROM t__cold FORMAT CSVWithNamesAndTypes").splitlines()[1:] == [
        '"Date","Enum8(\'a\' = 1, \'b\' = 2)","DateTime"',
        '"2025-01-01","b","1970-01-01 01:00:00"',
    ]


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        ("UInt64", ["many"]),
        ("String", [[1]]),
        ("Array(UInt8)", [1]),
        (ENUM, ["q"]),
        ("UInt16", [-1]),
        ("UUID", [1.5]),
        ("UInt32", [DAY]),
    ],
)
def test_an_uncastable_column_is_named(lab, kind, stored):
    lab.sql(f"CREATE TABLE hot (day Date, fine UInt8, odd {kind}) ENGINE = MergeTree ORDER BY day")
    lab.lake(pa.table({"day": [DAY], "fine": [1], "odd": stored}))
    with pytest.raises(
        HybridError, match=r"segment cold .*column odd: .* cannot be read as"
    ) as error:
        lab.publish(lab.config(None))
    assert "fine" not in str(error.value)
    assert lab.sql("EXISTS t") == "0\n"
