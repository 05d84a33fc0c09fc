"""Properties of the native reader. Each case has its seed, and ClickHouse writes the blocks."""

import asyncio
import contextlib
import itertools
import random

import pytest

from hybridproxy.config.server import Limits
from hybridproxy.proxy import frames
from hybridproxy.proxy.errors import ProxyError
from hybridproxy.proxy.native.blocks import BlockReader, skip_client_block
from hybridproxy.proxy.native.caller import may_change_session
from hybridproxy.proxy.native.columns import OpaqueError
from hybridproxy.proxy.native.query import read_query
from hybridproxy.proxy.native.wire import ClosedError, Reader, WireError
from hybridproxy.sql.statements import classify
from tests.support import native

PLAIN = [
    *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64, 128, 256)),
    *("Float32", "Float64", "Bool", "String", "FixedString(3)", "UUID", "IPv4", "IPv6"),
    *(
        "Date",
        "Date32",
        "DateTime('UTC')",
        "DateTime64(3)",
        "Enum8('a,(' = 1)",
        "Enum16('b' = 300)",
    ),
    *("Decimal(9, 2)", "Decimal(18, 2)", "Decimal(38, 2)", "Decimal(76, 2)"),
]
JSON = """concat('{"b":{"c":', number, '},"a":"x","k', number % 7, '":[1,{"z":2}]}')"""
SPECIAL = [
    f"CAST({JSON}, 'JSON')",
    f"[CAST({JSON}, 'JSON(max_dynamic_paths = 2, b.c UInt16, a LowCardinality(String), SKIP y)')]",
    "CAST(if(number % 2, toString(number), NULL), 'Variant(String, Array(UInt8))')",
    "[number::Dynamic, NULL, toLowCardinality('a')::Dynamic, [toDate(number)]::Dynamic]",
    "CAST(if(number % 2, number::Dynamic, 'a'::Dynamic), 'Dynamic(max_types = 1)')",
    "(tuple(), NULL, toIntervalDay(number), toBFloat16(number), repeat('x', number * number * 9))",
    "(CAST([[(1, 2)]], 'Polygon'), CAST([(1, 'a')], 'Nested(a UInt8, b String)'))",
    "CAST([toString(number)], 'SimpleAggregateFunction(any, Array(String))')",
    "CAST(range(9), 'QBit(Float32, 9)'), CAST(number, 'Time'), CAST(number, 'Time64(3)')",
]
WAYS = [
    {"client_protocol_version": 54453},
    {"client_protocol_version": 54479},
    {"client_protocol_version": 54460, "output_format_native_write_json_as_string": 1},
    {
        "client_protocol_version": 54460,
        "output_format_native_use_flattened_dynamic_and_json_serialization": 1,
    },
]


def random_type(chance, depth=0):
    plain = chance.choice(PLAIN)
    if depth > 2:
        return plain
    first, second = random_type(chance, depth + 1), random_type(chance, depth + 1)
    return chance.choice(
        [
            *(plain, f"Nullable({plain})", f"Array({first})", f"Map(String, {first})"),
            *(f"Tuple({first}, {second})", f"Tuple(`a b` {first}, c {second})"),
            *("LowCardinality(String)", "LowCardinality(Nullable(String))"),
        ]
    )


def in_pieces(data, chance):
    """A reader that gets the bytes in pieces of any size."""
    at = 0

    async def source():
        nonlocal at
        if at >= len(data):
            raise ClosedError("the end")
        start, at = at, at + chance.choice([1, 2, 30, 500, 70_000])
        return data[start:at]

    return Reader(source)


def passed_on(data, revision, is_compressed, chance):
    """What the proxy would send to ClickHouse of these bytes, as one block."""
    reader, passed = in_pieces(data, chance), []
    reader.copy_to(passed.append)
    asyncio.run(skip_client_block(reader, revision, is_compressed))
    reader.flush()
    return b"".join(passed)


@pytest.fixture(scope="module")
def blocks(_pair):
    """Pairs of a revision and a block."""
    node = _pair[1]
    if node.process is None:
        node.start()
    found = []
    for way in WAYS:
        chance = random.Random(str(way))
        selects = [f"SELECT {', '.join(SPECIAL)} FROM numbers(50)"]
        for seed in range(4):
            columns = ", ".join(f"c{n} {random_type(chance)}" for n in range(15))
            quoted = columns.replace("'", "''")
            source = f"generateRandom('{quoted}', {seed}, 300, 3)"
            selects.append(f"SELECT * FROM {source} LIMIT {chance.choice([1, 9, 90])}")
        for select in selects:
            reply = node.request(f"{select} FORMAT Native", way)
            assert reply.status == 200, reply.text
            found.append((way["client_protocol_version"], reply.body))
    return found


def test_a_block_is_passed_on_to_its_last_byte_and_no_further(blocks):
    behind = native.END + native.query("SELECT 1")
    for seed, (revision, block) in enumerate(blocks):
        chance = random.Random(seed)
        assert passed_on(block + behind, revision, False, chance) == block, seed
        size = chance.choice([300, 2**20])
        packed = b"".join(frames.pack(block[at : at + size]) for at in range(0, len(block), size))
        assert passed_on(packed + behind, revision, True, chance) == packed, seed


def frame_that(fits, size):
    """Tries contents until the checksum suits."""
    frames_of_that_size = (frames.pack(b"%0*d" % (size, n)) for n in itertools.count())
    return next(filter(fits, frames_of_that_size))


def test_frames_and_packets_that_look_like_each_other_are_told_apart():
    opaque = frames.pack(native.block(1, u=("AggregateFunction(uniq, UInt8)", b"")))
    last = native.data(frames.pack(native.block()))
    like_a_frame = frame_that(lambda f: frames.head_of(native.data(f)).is_within(2**30), 9)
    like_packets = [
        frame_that(lambda frame, first=first: frame[0] == first and 80 < frame[1] < 128, size)
        for first in (2, 3, 4, 7)
        for size in (6, 300)
    ]
    # Behind what would be a table's name, this one holds a whole frame but for its checksum.
    inner = bytes(100) + bytes(16) + frames.pack(b"inner")[16:]
    candidates = (frames.pack(inner + b"%d" % n) for n in itertools.count())
    like_packets.append(next(each for each in candidates if each.startswith(bytes([2, 123]))))
    for seed, frame in enumerate(like_packets):
        for behind in (last, native.CANCEL + native.query("SELECT 1")):
            passed = passed_on(opaque + frame + behind, 54460, True, random.Random(seed))
            assert passed == opaque + frame, seed
    assert passed_on(opaque + native.data(like_a_frame), 54460, True, random.Random(0)) == opaque


def test_a_damaged_block_is_read_or_refused_but_never_more(blocks):
    refused = 0
    for seed in range(600):
        chance = random.Random(seed)
        revision, block = chance.choice(blocks)
        damaged = bytearray(block)
        for _ in range(chance.randint(1, 5)):
            damaged[chance.randrange(min(len(block), chance.choice([60, 600, 10**6])))] = (
                chance.choice([0, 1, 0x28, 0x29, 0x2C, 0x80, 0xFF, chance.randrange(256)])
            )
        try:
            assert damaged.startswith(passed_on(bytes(damaged), revision, False, chance))
        except (WireError, OpaqueError):
            refused += 1
    assert 100 < refused < 600


@pytest.mark.parametrize("kind", ["LowCardinality(Nullable)", "JSON('a)"])
def test_a_type_that_cannot_be_read_is_refused(kind):
    with pytest.raises(OpaqueError):
        passed_on(native.block(1, c=(kind, b"\x02" + bytes(99))), 54460, False, random.Random(0))


def test_strings_of_any_lengths_are_counted_exactly():
    for seed in range(200):
        chance = random.Random(seed)
        sizes = chance.choice(
            [
                [0],
                [36],
                [0, 1, 5],
                [3, 7] * 200 + [128],
                [1, 127, 128, 300],
                [127, 128, 16383, 16384, 2],
            ]
        )
        count = chance.randint(1, 60 if 16384 in sizes else 1500)
        values = [chance.randbytes(chance.choice(sizes)) for _ in range(count)]
        block = native.block(len(values), s=("String", b"".join(map(native.text, values))))
        assert passed_on(block + native.text(values[0]) * 9, 54460, False, chance) == block, seed


def test_a_query_is_sent_on_as_it_came_but_for_its_mark():
    packet = native.query("SELECT 'é'", query_id="mine", max_threads=2, log_comment="x" * 300)
    for seed in range(300):
        chance = random.Random(seed)
        reader = in_pieces(packet[1:], chance)
        sent = asyncio.run(read_query(reader, native.REVISION, Limits())).encode(native.REVISION)
        assert sent == packet.replace(native.text("here"), native.text("here#hybridproxy"))
        damaged = bytearray(packet[1:])
        damaged[chance.randrange(100)] = chance.randrange(256)
        with contextlib.suppress(WireError, ProxyError):
            read = asyncio.run(read_query(in_pieces(bytes(damaged), chance), 54460, Limits()))
            again = in_pieces(read.encode(54460)[1:], chance)
            assert asyncio.run(read_query(again, 54460, Limits())).text == read.text


def test_the_values_of_a_side_query_are_those_of_json(pair):
    select = (
        "SELECT toInt8(-1), toUInt64(-1), toInt128(-5), 0.5, true, NULL, 'é', [[1], []], (1, 'a'), "
        "toLowCardinality(nullIf(toString(number), '1')), toNullable(number) FROM numbers(3)"
    )

    async def values(block):
        reader = BlockReader(in_pieces(block, random.Random(1)), 54479, False)
        await reader.head()
        return await reader.values()

    block = pair[0].request(f"{select} FORMAT Native", WAYS[1]).body
    start = [-1, 2**64 - 1, -5, 0.5, True, None, "é", [[1], []], [1, "a"]]
    assert asyncio.run(values(block)) == [[*start, "0", 0], [*start, None, 1], [*start, "2", 2]]


@pytest.mark.parametrize(
    ("statement", "changes"),
    [
        ("SELECT 'SET'", False),
        ("INSERT INTO t VALUES", False),
        ("ALTER TABLE t DROP COLUMN c", False),
        ("/* */ set max_threads = 1", True),
        ("USE db", True),
        ("SET ROLE r", True),
        ("BEGIN TRANSACTION", True),
        ("create temporary table t (n UInt8)", True),
        ("SELECT 1 PARALLEL WITH USE db", True),
    ],
)
def test_which_statements_tie_a_connection_to_its_server(statement, changes):
    assert may_change_session(statement, classify(statement)) is changes
