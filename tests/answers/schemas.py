"""Generated hybrid tables: sharded MergeTree, a second MergeTree and Iceberg, beside an oracle."""

import random
from dataclasses import dataclass

ROWS = 1500
ZONE = "America/St_Johns"  # half an hour off, with daylight saving


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    type: str
    value: str = ""  # of $h, a hash of the row
    stored: str = "$c"  # how an Iceberg writer would keep the column $c
    subcolumns: tuple[tuple[str, str], ...] = ()  # what follows the name, and its kind


_WORDS = "['', 'a', 'b', 'ab', 'Zürich', 'it''s', 'x y'][1 + $h % 7]"
_TYPES = [
    ("int", "UInt8", "$h % 5 * 63", "toInt32($c)"),
    ("int", "UInt16", "$h % 6 * 13107", "toInt32($c)"),
    ("int", "UInt32", "$h % 9 * 500000000", "toInt64($c)"),
    ("int", "UInt64", "cityHash64($h % 40)", "toInt64($c)"),
    ("int", "UInt64", "cityHash64($h % 40)", "toDecimal128($c, 0)::Decimal(20, 0)"),
    ("int", "Int32", "$h % 21 - 10", "$c"),
    ("int", "Nullable(Int64)", "if($h % 4 = 0, NULL, $h % 13 - 6)", "$c"),
    ("wide", "Int128", "toInt128($h % 7 - 3) * toInt128(9000000000000000000) * 5", "toString($c)"),
    ("wide", "UInt256", "bitShiftLeft(toUInt256($h % 5), 200)", "toString($c)"),
    ("wide", "Decimal(76, 3)", "toDecimal256($h % 999, 3) / 8", "toString($c)"),
    ("decimal", "Decimal(18, 2)", "toDecimal64($h % 2000, 2) / 4 - 100", "$c"),
    ("float", "Float64", "$h % 64 / 8 - 2", "$c"),
    ("float", "Nullable(Float32)", "if($h % 5 = 0, NULL, $h % 32 / 4)", "$c"),
    ("string", "String", _WORDS, "$c"),
    ("string", "LowCardinality(String)", _WORDS, "CAST($c, 'String')"),
    (
        "string",
        "LowCardinality(Nullable(String))",
        f"nullIf({_WORDS}, 'b')",
        "$c::Nullable(String)",
    ),
    ("other", "FixedString(2)", "['de', 'fr', 'u'][1 + $h % 3]", "$c"),
    ("enum", "Enum8('b' = -1, 'a' = 2, 'ab' = 3)", "['a', 'b', 'ab'][1 + $h % 3]", "toString($c)"),
    ("enum", "Enum16('b' = 1, 'a' = 300, 'ab' = 9)", "['a', 'b', 'ab'][1 + $h % 3]", "toInt32($c)"),
    ("other", "UUID", "reinterpretAsUUID(sipHash128($h % 9))", "toString($c)"),
    ("other", "IPv4", "toIPv4(toUInt32($h % 9 * 500000000))", "toInt64(toUInt32($c))"),
    ("other", "IPv6", "toIPv6(concat('2001:db8::', toString($h % 9)))", "toString($c)"),
    ("other", "Bool", "$h % 2", "$c"),
    ("date", "Date32", "toDate32('2025-01-01') + $h % 300", "$c"),
    (
        "time",
        "DateTime('Asia/Tokyo')",
        "1735689600 + $h % 300 * 86000",
        "toDateTime64($c, 6, 'UTC')",
    ),
    (
        "time",
        "DateTime64(9, 'UTC')",
        "fromUnixTimestamp64Nano(toInt64(1735689600123456789 + $h % 300 * 86000000000001))",
        "toUnixTimestamp64Nano($c)",
    ),
    ("array", "Array(UInt16)", "range($h % 4)", "$c::Array(Int32)"),
    ("array", "Array(String)", "arraySlice(['a', 'b', 'ab'], 1 + $h % 3, $h % 4)", "$c"),
    (
        "map",
        "Map(String, UInt32)",
        "if($h % 3 = 0, map(), map('a', $h % 5))",
        "$c::Map(String, Int64)",
    ),
]
_AS_INSTANT = "toDateTime64($c, 6, 'UTC')"
_ALWAYS = [
    Column("id", "int", "UInt32", "number", "toInt64($c)"),
    Column("ts", "time", "DateTime", "1735700000 + number * 21000", _AS_INSTANT),
    Column("day", "date", "Date", "toDate(ts)"),
    Column("ms", "time", "DateTime64(3)", "toDateTime64(ts, 3) + 0.25", _AS_INSTANT),
    Column("tenant", "int", "Nullable(UInt16)", "nullIf($h % 20, 7)", "toInt32($c)"),
    Column("code", "string", "String", "['DE', 'FR', 'JP', 'US', 'XX'][1 + $h % 5]"),
]
# Only a moved table has these. Their values come from an EPHEMERAL column, so none can be
# computed again from the stored ones.
_MOVED_DECLARED = """
    h UInt64 EPHEMERAL,
    j JSON(n UInt8) DEFAULT format('{{"n":{},"a":{{"b":{}}}}}', h % 5, ['1', '"ab"'][1 + h % 2]),
    v Variant(Int64, String) DEFAULT ['-1', 'a', 'ab', NULL][1 + h % 4],
    dyn Dynamic DEFAULT if(h % 3 = 0, toInt64(h % 7)::Dynamic, ['a', 'b'][1 + h % 2]::Dynamic),
    `nest.k` Array(String) DEFAULT arraySlice(['a', 'b', 'ab'], 1, h % 4),
    `nest.v` Array(UInt16) DEFAULT range(h % 4),
    twice UInt64 ALIAS id * 2
"""
_MOVED_COLUMNS = [
    Column("j", "json", "JSON", subcolumns=((".n", "int"), (".a.b.:Int64", "int"))),
    Column("v", "variant", "Variant", subcolumns=((".Int64", "int"), (".String", "string"))),
    Column("dyn", "dynamic", "Dynamic", subcolumns=((".Int64", "int"), (".String", "string"))),
    Column("nest", "nested", "Nested", subcolumns=((".k", "array"), (".v", "array"))),
    Column("twice", "int", "UInt64"),
]
# The watermarks, then the predicates of hot, warm and cold.
_LAYOUTS = [
    ({"a": "2025-09-01", "b": "2025-05-15"}, "day >= {a}", "day >= {b} AND day < {a}", "day < {b}"),
    (
        {"a": "2025-09-01 00:00:00", "b": "2025-05-15 12:30:00"},
        "ts >= {a}",
        "NOT (ts < {b} OR ts >= {a})",
        "ts < {b}",
    ),
    ({"a": "1000", "b": "500"}, "id > {a}", "id BETWEEN {b} AND {a}", "id < {b}"),
    ({}, "tenant % 4 = 0 OR tenant IS NULL", "tenant % 4 = 1", "tenant % 4 IN (2, 3)"),
    (
        {"a": "2025-09-01 00:00:00.250"},
        "ms >= {a} AND code >= 'JP'",
        "ms >= {a} AND code < 'JP'",
        "ms < {a}",
    ),
    ({"a": "JP", "b": "FR"}, "code > {a}", "code > {b} AND code <= {a}", "code <= {b}"),
    ({}, "id >= 1400", "id >= 500 AND id < 1000", "id < 500 OR id BETWEEN 1000 AND 1399"),
]
MOVED = len(_LAYOUTS)  # one more: tiered in place, by the product's own commands
LAYOUTS = MOVED + 1


@dataclass(frozen=True)
class Schema:
    name: str
    columns: list[Column]
    config: dict
    split_by: list[str]  # the columns of the predicates
    move_to: str = ""


def create(stack, seed):
    """Every segment holds every row, so any slip in a guard shows."""
    pick = random.Random(seed)
    types = [_TYPES[(seed * 7 + step) % len(_TYPES)] for step in range(7)] + pick.sample(_TYPES, 4)
    columns = _ALWAYS + [Column(f"c{number}", *each) for number, each in enumerate(types)]
    name = f"g{seed}"
    values = ", ".join(
        f"CAST({c.value.replace('$h', f'cityHash64(number, {n})')} AS {c.type}) AS {c.name}"
        for n, c in enumerate(columns)
    )
    rows = f"(SELECT {values} FROM numbers({ROWS}))"

    def load(node, table, listed, where="1"):
        declared = ", ".join(f"{c.name} {c.type}" for c in listed)
        names = ", ".join(c.name for c in listed)
        node.sql(f"CREATE TABLE db.{table} ({declared}) ENGINE = MergeTree ORDER BY id")
        node.sql(f"INSERT INTO db.{table} SELECT {names} FROM {rows} WHERE {where}")

    if seed % LAYOUTS == MOVED:
        return _to_be_moved(stack, name, columns, rows, is_local=seed // LAYOUTS % 2 == 0)
    load(stack.oracle, name, columns)
    for index, node in enumerate(stack.shards):
        load(node, f"{name}_local", columns, f"intHash32(id) % 2 = {index}")
    stack.initiator.sql(
        f"CREATE TABLE db.{name}_hot AS db.{name}_local "
        f"ENGINE = Distributed(main, db, {name}_local)"
    )
    load(stack.initiator, f"{name}_warm", columns[::-1])
    stored = ", ".join(f"{c.stored.replace('$c', f'r.{c.name}')} AS {c.name}" for c in columns)
    stack.write_iceberg(name, f"SELECT {stored} FROM {rows} AS r", month_of="day")
    watermarks, hot, warm, cold = _LAYOUTS[seed % LAYOUTS]
    config = {
        "watermarks": watermarks,
        "derived": {"day": "toDate(ts)"},
        "segments": [
            {"name": "hot", "source": f"db.{name}_hot", "where": hot},
            {"name": "warm", "source": f"db.{name}_warm", "where": warm},
            {
                "name": "cold",
                "iceberg": {"catalog": "lake", "table": f"lake.{name}"},
                "where": cold,
            },
        ],
    }
    split_by = [
        c.name for c in _ALWAYS if c.name in f"{hot} {warm} {cold}".replace("(", " ").split()
    ]
    return Schema(name, columns, config, split_by)


def _to_be_moved(stack, name, columns, rows, is_local):
    """With a Bloom filter, and a projection for each column that a query is likely to group by."""
    keys = [c.name for c in columns if c.kind not in ("float", "array", "map")]
    numbers = [c.name for c in columns if c.kind in ("int", "decimal")]
    aggregates = [f"{f}({c})" for c in numbers for f in ("sum", "avg", "uniq", "uniqExact")]
    aggregates += [f"{f}({c})" for c in keys for f in ("min", "max")]
    declared = ", ".join(f"{c.name} {c.type}" for c in columns) + f", {_MOVED_DECLARED}"
    if not is_local:  # a wide table, of whose further columns only `*` reads any
        declared += "".join(f", wide{n} UInt8 DEFAULT h % {n + 2}" for n in range(90))
    stack.oracle.sql(f"CREATE TABLE db.{name} ({declared}) ENGINE = MergeTree ORDER BY id")
    stack.initiator.sql(
        f"CREATE TABLE db.{name} ({declared}, INDEX codes code TYPE bloom_filter, PROJECTION every "
        f"(SELECT {', '.join(keys)}, count(), {', '.join(aggregates)} GROUP BY {', '.join(keys)})) "
        "ENGINE = MergeTree PARTITION BY toYYYYMM(day) ORDER BY id"
    )
    names = ", ".join(c.name for c in columns)
    for node in (stack.oracle, stack.initiator):
        node.sql(f"INSERT INTO db.{name} ({names}, h) SELECT *, cityHash64(id) FROM {rows}")
    config = {"tier_by": "day", "late_rows": "visible", "watermarks": {"hot_from": "2024-01-01"}}
    if is_local:  # all columns but those that only a moved table has
        config["keep_local"] = "1GB"
    return Schema(name, columns + _MOVED_COLUMNS, config, ["day"], "2025-08-10")
