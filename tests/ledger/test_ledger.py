"""The stored form, the states, and the decisions that the model's plain MergeTree cannot reach."""

import json
from dataclasses import replace

import pytest

from hybridproxy.ledger import events, questions
from hybridproxy.ledger.assess import assess
from hybridproxy.ledger.catch_up import CatchUp
from hybridproxy.ledger.encoding import PROPERTY, decode, encode
from hybridproxy.ledger.lake_events import FilesRewritten
from hybridproxy.ledger.ranges import Circumstances, Difference, HotRange
from hybridproxy.ledger.state import Ledger, RangeRecord, RangeState, Restore, SourceLedger, Trim
from hybridproxy.model import Checksum

PLAIN = Circumstances("day < 5", "columns", key="key")
REPLACING, SUMMING = replace(PLAIN, replaces=True), replace(PLAIN, adds=True, cancels=True)
HELD, ONE_ROW = Checksum(2, 20), Checksum(1, 7)
CHANGED = HotRange("p", 3, stamp="new", blocks={"1p": (1, 0)})


def with_record(**fields):
    record = RangeRecord(rows=2, checksum=20, stamp="old", blocks={"1p": (1, 0)}, **fields)
    return SourceLedger(partition_key="k", ranges={"p": record})


def decided(decision, **answers):
    """A question that has no answer here must not be asked."""
    answers, answer = {"LakeExists": True, **answers}, None
    try:
        while True:
            answer = answers[type(decision.send(answer)).__name__]
    except StopIteration as end:
        return end.value


def assessed(ledger, facts, hot=HELD + ONE_ROW, **answers):
    return decided(assess(ledger, facts), HotRanges=[CHANGED], HotChecksums={"p": hot}, **answers)


def test_the_stored_keys_are_those_of_version_3():
    record = {"rows": 2, "since": "day < 1", "through": {"1/p": 4}, "stored": 3, "doubt": "why"}
    source = {
        "partition_key": "k",
        "ranges": {"p": record},
        "trimmed": {"p": {"where": "day < 1", "at": 1.0, "but": ["f"]}},
        "trim": {"final": True, "freed": {"q": record}},
    }
    text = json.dumps({"sources": {"db.t": source}, "version": 3})
    ledger = decode({PROPERTY: text}, "lake")
    assert ledger.sources["db.t"].ranges["p"] == RangeRecord(
        rows=2, already_cold="day < 1", offsets={"1/p": 4}, lake_rows=3, why_unclear="why"
    )
    assert encode(ledger) == text


def test_each_range_has_one_state():
    ledger = SourceLedger(
        partition_key="k",
        ranges={"a": RangeRecord(), "b": RangeRecord(), "d": RangeRecord(mismatch="how")},
        trim=Trim(ranges=["b"]),
        restore=Restore(staging="s", ranges=["c"]),
        vanished={"e": RangeRecord()},
    )
    assert [ledger.state_of(name) for name in "zabcde"] == list(RangeState)


def test_an_event_in_the_wrong_state_changes_nothing():
    ledger = with_record()
    with pytest.raises(events.ImpossibleEventError, match="Partition p is in handover"):
        ledger.apply(events.RangeTrimmed("p"))
    assert ledger == with_record()


def test_every_event_that_concerns_a_range_names_its_states():
    kinds = [
        k for k in vars(events).values() if isinstance(k, type) and issubclass(k, events.Event)
    ]
    of_ranges = {kind for kind in kinds if kind.concerns is not events.Event.concerns}
    assert of_ranges - {events.RangeEvent} == {kind for kind in kinds if kind.allowed}


def test_parts_that_are_as_recorded_are_not_read():
    decision = assess(with_record(), PLAIN)
    assert next(decision) == questions.HotRanges()
    assert decision.send([HotRange("p", 2, stamp="old")]) == questions.HotChecksums([])


def test_assessing_changes_nothing_until_its_events_are_applied():
    ledger = with_record()
    found = assessed(ledger, PLAIN, HELD)
    assert ledger == with_record()
    ledger.apply(*found.events)
    assert ledger.ranges["p"].stamp == "new"


def test_a_need_follows_the_files_of_its_record():
    ledger = with_record(files=["old"])
    difference = Difference(ONE_ROW, Checksum(), 0, "1")
    [need] = assessed(ledger, PLAIN, MirrorDifference=difference).needs
    Ledger(sources={"t": ledger}).apply(FilesRewritten(["old"], ["new"]))
    assert need.record.files == ["new"]


@pytest.mark.parametrize(("gone", "outcome"), [(0, ["upsert"]), (1, ["changed"])])
def test_a_newer_version_is_late_and_a_missing_key_is_a_conflict(gone, outcome):
    difference = Difference(ONE_ROW, ONE_ROW, gone, "1")
    found = assessed(with_record(), REPLACING, MirrorDifference=difference, WinningKeys=["k"])
    assert [n.action for n in found.needs] + [c.kind for c in found.conflicts] == outcome


@pytest.mark.parametrize(("has_ttl", "outcome"), [(False, ["replace"]), (True, ["changed"])])
def test_a_key_may_cancel_out_unless_something_else_could_have_taken_it(has_ttl, outcome):
    facts, difference = replace(SUMMING, has_ttl=has_ttl), Difference(Checksum(), ONE_ROW, 1, "1")
    found = assessed(with_record(), facts, MirrorChecksum=HELD, MirrorDifference=difference)
    assert [n.action for n in found.needs] + [c.kind for c in found.conflicts] == outcome


@pytest.mark.parametrize(
    ("facts", "conflicts", "state"),
    [(PLAIN, [], RangeState.VANISHED), (SUMMING, ["emptied"], RangeState.IN_HANDOVER)],
)
def test_a_range_without_hot_rows_has_vanished_unless_rows_can_cancel(facts, conflicts, state):
    ledger = with_record()
    found = decided(assess(ledger, facts), HotRanges=[], HotChecksums={})
    ledger.apply(*found.events)
    assert ([each.kind for each in found.conflicts], ledger.state_of("p")) == (conflicts, state)


def test_a_revoked_trim_gives_the_records_back():
    ledger = with_record(files=["carried"])
    ledger.apply(events.TrimBegun(Trim(ranges=["p"])))
    ledger.apply(events.TrimMadeFinal(["p_1_1_0"], {"p": {"1/p": 1}}, adds=True))
    assert (ledger.ranges, ledger.unmerged) == ({}, {"p": ["carried"]})
    ledger.apply(events.TrimRevoked(), events.TrimEnded())
    assert (ledger.ranges["p"].held, ledger.ranges["p"].stamp, ledger.unmerged) == (HELD, "", {})


def test_a_ledger_of_version_1_gets_its_records():
    source = {"partition_key": "k", "trimmed": {"p": {"where": "day < 3", "at": 1, "but": ["f"]}}}
    whole = decode({PROPERTY: json.dumps({"version": 1, "sources": {"t": source}})}, "lake")
    ledger = whole.sources["t"]
    decided(
        CatchUp(whole, ledger, PLAIN, {}).run(),
        OwnFileCounts={},
        HotRanges=[CHANGED],
        LakeChecksums={"p": Checksum(9, 90)},
        HotChecksums={"p": HELD + ONE_ROW},
        LakeFiles=["lake/f"],
        MirrorDifference=Difference(ONE_ROW, Checksum(), 0, "1"),
    )
    record = ledger.ranges["p"]
    assert (record.held, record.already_cold, record.files) == (HELD, "(day < 3)", ["lake/f"])
    assert (whole.has_trimmed, ledger.trimmed, ledger.predicate) == (True, {}, "day < 5")
