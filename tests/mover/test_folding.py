"""Trims of tables whose engine folds a late row into an exported one."""

import contextlib
import itertools
import re

import pytest

from hybridproxy.mover.trim import folding
from hybridproxy.mover.trim.session import TrimSession
from tests.mover.mortal import Mortal
from tests.support.background import repeating

pytestmark = pytest.mark.slow

COLUMNS = "day Date, id UInt64, n Int64"
ORDER = "ORDER BY (day, id)"
MONTHLY = f"SummingMergeTree PARTITION BY toYYYYMM(day) {ORDER}"
ROWS = "SELECT toDate('2025-01-01') + intDiv(number, 10), number, {} FROM numbers(1200)"
WATERMARK = "2025-03-15"


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


def summing(tiering, engine=MONTHLY, cluster=""):
    """Moved, and not yet trimmed."""
    table = tiering(columns=COLUMNS, engine=engine, cluster=cluster).fill(ROWS.format(1000))
    table.move(WATERMARK)
    return table


def add(table, row, amount=1):
    """A late row with the key of an exported one, on its shard."""
    values = f"(toDate('2025-01-01') + {row // 10}, {row}, {amount})"
    table.insert(values, shard=row % len(table.shards))


def cold_total(table):
    return int(table.sql(f"SELECT sum(n) FROM {table.hot} WHERE day < '{WATERMARK}'"))


def merge_settings(table):
    select = f"SELECT engine_full FROM system.tables WHERE name = '{table.stem}_local'"
    return [re.findall(r"\w+_to_merge_at_once = \d+", node.sql(select)) for node in table.shards]


def at(monkeypatch, owner, name, action, before=False):
    """Do something once, just before or after a step."""
    original = getattr(owner, name)

    async def hooked(*arguments):
        monkeypatch.setattr(owner, name, original)
        if before:
            action()
        result = await original(*arguments)
        if not before:
            action()
        return result

    monkeypatch.setattr(owner, name, hooked)


@contextlib.contextmanager
def trickle(table, write, total):
    """Each `write` adds 1 to `total`. A reader checks every answer against the writes so far."""
    table.publish()
    select = f"SELECT {total} FROM {table.view}"
    start = int(table.sql(select))
    begun = acknowledged = 0

    def write_next(_):
        nonlocal begun, acknowledged
        begun += 1
        write(begun * 311 % 730, begun)
        acknowledged += 1

    def read(_):
        least = start + acknowledged
        assert least <= int(table.sql(select)) <= start + begun

    with repeating(write_next, 0.1), repeating(read, 0.5):
        yield


@pytest.mark.parametrize(
    ("partition", "cluster"),
    [
        ("toYYYYMM(day)", "main"),
        heavy("tuple()", ""),
        heavy("toMonday(day)", ""),
        heavy("(toYYYYMM(day), id % 2)", "main"),
        heavy("id % 3", ""),
    ],
)
def test_every_sum_is_right_while_a_trickle_meets_the_trim(tiering, partition, cluster):
    engine = f"SummingMergeTree PARTITION BY {partition} {ORDER}"
    table = tiering(columns=COLUMNS, engine=engine, cluster=cluster).fill(ROWS.format(100_000))
    with trickle(table, lambda row, _: add(table, row), "sum(n)"):
        table.move(WATERMARK)
        table.trim()
    assert cold_total(table) < 100_000
    assert merge_settings(table) == [[]] * len(table.shards)
    table.assert_right()


@pytest.mark.parametrize(
    "engine",
    [
        "CollapsingMergeTree(sign)",
        heavy("VersionedCollapsingMergeTree(sign, n)"),
        heavy("AggregatingMergeTree"),
        heavy("CoalescingMergeTree"),
    ],
)
def test_the_other_engines_are_trimmed_under_a_trickle(tiering, engine):
    kind = "SimpleAggregateFunction(max, {})" if "Aggregating" in engine else "{}"
    table = tiering(
        columns=f"day Date, id UInt64, n {kind.format('Int64')}, sign {kind.format('Int8')}",
        engine=f"{engine} PARTITION BY toYYYYMM(day) {ORDER}",
        cluster="",
    ).fill(ROWS.format("1, 1"))
    values = dict.fromkeys(range(730), 1)

    def raise_value(row, _):
        key = f"toDate('2025-01-01') + {row // 10}, {row}"
        cancel = f"({key}, {values[row]}, -1), " if "Collapsing" in engine else ""
        values[row] += 1
        table.insert(f"{cancel}({key}, {values[row]}, 1)")

    with trickle(table, raise_value, "sum(n * sign)"):
        table.move(WATERMARK)
        table.trim()
    assert table.sql(f"SELECT countIf(n * sign = 1) FROM {table.hot} WHERE id < 730") == "0\n"
    table.assert_right()


def test_a_late_addend_shows_at_each_step_of_the_trim_and_outlasts_it(tiering, monkeypatch):
    engine = f"{MONTHLY} SETTINGS max_parts_to_merge_at_once = 50"
    table = summing(tiering, engine)
    add(table, 3)
    table.sql(f"OPTIMIZE TABLE {table.local} FINAL")

    def add_and_check():
        add(table, 3)
        table.assert_right()

    at(monkeypatch, TrimSession, "announce", add_and_check)
    at(monkeypatch, folding, "_wait", add_and_check)
    assert "min_parts_to_merge_at_once" in table.trim("--dry-run")
    assert "freed 3 partitions" in table.trim()
    assert cold_total(table) == 2
    assert merge_settings(table) == [["max_parts_to_merge_at_once = 50"]]
    table.assert_right()


@pytest.mark.parametrize("step", ["with_notice", "at_the_last_moment"])
def test_a_merge_that_crosses_the_trim_makes_it_begin_anew(tiering, monkeypatch, step):
    table = summing(tiering)

    def cross():
        add(table, 3)
        add(table, 700, -1000)
        table.sql(f"OPTIMIZE TABLE {table.local} FINAL")
        table.sql(f"OPTIMIZE TABLE {table.plain} FINAL")
        table.assert_right()

    if step == "with_notice":
        at(monkeypatch, TrimSession, "announce", cross)
    else:
        at(monkeypatch, folding, "send_deletes", cross, before=True)
    assert "freed 3 partitions" in table.trim()
    assert cold_total(table) == 0
    table.assert_right()


def test_a_merge_that_crosses_a_half_done_trim_is_a_conflict(tiering, monkeypatch):
    table = summing(tiering, cluster="main")

    def cross():
        add(table, 3)
        table.shards[1].sql(f"OPTIMIZE TABLE {table.local} PARTITION 202501 FINAL")

    at(monkeypatch, folding, "send_deletes", cross, before=True)
    assert "202501 stays" in table.trim(fails=True)
    assert "hybridproxy resolve" in table.nodes[0].request(f"SELECT sum(n) FROM {table.view}").text
    assert table.sql(f"SELECT sum(n) FROM {table.view} WHERE day >= '2025-02-01'") == "890000\n"


@pytest.mark.parametrize("engine", [MONTHLY, heavy(f"SummingMergeTree {ORDER}")])
def test_a_merge_that_cancels_all_exported_rows_does_not_pass_for_the_trim(
    tiering, monkeypatch, engine
):
    table, replies = summing(tiering, engine), []

    def cancel():
        table.fill(f"{ROWS.format(-1000)} WHERE number < 730")
        for each in (table.local, table.plain):
            table.sql(f"OPTIMIZE TABLE {each} FINAL")
        table.flush_log()

    async def cancel_and_ask(session, *arguments):
        monkeypatch.setattr(folding, "send_deletes", send)
        cancel()
        await session.run.follow()
        replies.append(table.nodes[0].request(f"SELECT sum(n) FROM {table.view}").text)
        return await send(session, *arguments)

    send = folding.send_deletes
    monkeypatch.setattr(folding, "send_deletes", cancel_and_ask)
    table.trim(fails=True)
    replies.append(table.nodes[0].request(f"SELECT sum(n) FROM {table.view}").text)
    assert ["hybridproxy resolve" in reply for reply in replies] == [True, True]


def test_a_trim_is_no_reason_to_doubt_a_key_that_cancels_elsewhere(tiering, monkeypatch):
    """Its mutation renames the parts of the ranges that later steps free."""
    monkeypatch.setattr("hybridproxy.mover.trim.by_offset.MAX_COMMANDS", 0)
    monkeypatch.setattr("hybridproxy.mover.trim.planning._STEP_BYTES", 0)
    table = summing(tiering)
    add(table, 700, -1000)
    for each in (table.local, table.plain):
        table.sql(f"OPTIMIZE TABLE {each} FINAL")
    at(monkeypatch, folding, "_wait", table.assert_right)
    assert "freed 3 partitions" in table.trim()
    table.assert_right()


@pytest.mark.parametrize("stride", [9, heavy(1)])
def test_answers_stay_right_after_a_kill_and_a_merge(tiering, stride):
    table = summing(tiering, f"SummingMergeTree {ORDER}")
    for step in itertools.count(1, stride):
        add(table, 3)
        table.move(WATERMARK)
        add(table, 3)
        trimmer = Mortal(table, "trim", at=step)
        if trimmer.wait() == 0:
            break
        assert trimmer.signalled, trimmer.output
        add(table, 3)
        table.sql(f"OPTIMIZE TABLE {table.local} FINAL")
        table.assert_right()
    assert step > 10
    assert (cold_total(table), merge_settings(table)) == (0, [[]])
    table.assert_right()
