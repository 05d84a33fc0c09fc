"""The ledger's decisions and events keep every row, in generated histories of a model."""

import pytest

from hybridproxy.ledger import assess, sealing
from hybridproxy.ledger.events import records
from hybridproxy.ledger.state import RangeState
from tests.ledger.mover import Mover
from tests.ledger.simulate import (
    TO_A_COMMIT,
    TO_THE_END,
    BrokenInvariantError,
    FailedHistoryError,
    generate,
    play,
    simulate,
)
from tests.ledger.world import PLAIN, REPLICATED, SUMMING, UNNUMBERED


def test_no_history_loses_or_repeats_a_row():
    seen = simulate(range(1000))
    assert seen.keys() >= {*RangeState, "changed", "restored", "interrupted", "emptied", "crossed"}


def test_a_twin_that_arrives_during_a_move_back_is_not_taken_for_a_copy():
    trimmed = [("insert", 1, 2, 1), ("move_on", 3, TO_THE_END), ("trim", TO_THE_END)]
    assert "restored" not in play(PLAIN, [*trimmed, ("move_back", 2, 2), ("insert", 2, 2, 1)])


def test_a_restore_is_noticed_after_a_trim_that_reached_one_shard():
    exported = [("insert", 2, 1, 1), ("insert", 1, 0, 0), ("move_on", 2, TO_THE_END)]
    cut_short = [("insert", 1, 1, 1), ("trim", TO_A_COMMIT), ("proceed", 1), ("kill",)]
    assert "restored" in play(PLAIN, [*exported, *cut_short, ("restore", 0)])


def test_a_disk_that_goes_back_is_noticed_after_a_trim_in_two_goes():
    exported = [("insert", 1, 0, 1), ("insert", 2, 1, 1), ("move_on", 1, TO_A_COMMIT)]
    carried = [("insert", 2, 0, 2), ("proceed", TO_THE_END)]
    crossed = [("trim", TO_A_COMMIT), ("merge", 0, 0), ("proceed", TO_THE_END)]
    assert "restored" in play(PLAIN, [*exported, *carried, *crossed, ("revert_disk", 0)])


def test_a_disk_that_goes_back_is_noticed_after_a_trim_that_reached_one_shard():
    exported = [("insert", 2, 0, 1), ("insert", 1, 0, 0), ("move_on", 2, TO_THE_END)]
    cut_short = [("trim", TO_A_COMMIT), ("proceed", 3), ("kill",), ("move_on", 0, TO_THE_END)]
    assert "restored" in play(REPLICATED, [*exported, *cut_short, ("revert_disk", 0)])


def test_a_further_export_does_not_hide_a_conflict():
    exported = [("insert", 1, 0, 0), ("insert", 1, 1, 1), ("move_on", 1, TO_THE_END)]
    swapped = [("insert", 1, 0, 2), ("delete", 0, 0)]
    assert "changed" in play(PLAIN, [*exported, *swapped, ("move_on", 1, TO_THE_END)])


def test_a_further_export_does_not_hide_that_a_folding_trim_was_unclear():
    hot = [("insert", 2, 1, 2), ("insert", 2, 1, 1)]
    exported = [("insert", 2, 0, 4), ("move_on", 1, TO_THE_END)]
    unclear = [("trim", TO_A_COMMIT), ("merge", 0, 0), ("proceed", TO_THE_END)]
    further = [("move_on", 1, TO_A_COMMIT), ("insert", 1, 0, -1)]
    assert "interrupted" in play(SUMMING, [*hot, *exported, *unclear, *further])


def test_a_twin_that_merges_into_a_trimmed_part_is_not_taken_for_the_exported_row():
    exported = [
        ("insert", 1, 1, 1),
        ("insert", 1, 0, 0),
        ("merge", 0, 0),
        ("move_on", 1, TO_THE_END),
    ]
    mutated = [("trim", TO_A_COMMIT), ("proceed", 1)]
    twin = [("insert", 1, 0, 0), ("merge", 0, 0)]
    assert "interrupted" in play(UNNUMBERED, [*exported, *mutated, *twin])


def test_a_merge_that_comes_before_the_mutation_is_no_conflict():
    exported = [
        ("insert", 1, 1, 1),
        ("insert", 1, 0, 0),
        ("merge", 0, 0),
        ("move_on", 1, TO_THE_END),
    ]
    merged = [("trim", TO_A_COMMIT), ("insert", 1, 1, 2), ("merge", 0, 0)]
    assert "interrupted" not in play(UNNUMBERED, [*exported, *merged])


def take_restored_rows_for_late(self, need):
    yield from ()
    return need


def take_late_rows_for_exported(self):
    yield from self._confirm()


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (assess._RangeAssessor, "_unless_restored", take_restored_rows_for_late),
        (assess._RangeAssessor, "_rows_past_offsets", take_late_rows_for_exported),
        (records, "note_freed", lambda ledger, offsets: None),
    ],
)
def test_a_planted_fault_is_found_and_its_history_shrunk(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(FailedHistoryError) as caught:
        simulate(range(1000))
    assert isinstance(caught.value.__cause__, BrokenInvariantError)
    assert len(caught.value.steps) <= 8


@pytest.mark.parametrize(("shard", "is_conflict"), [(2, False), (1, True)])
def test_a_merge_that_crosses_a_sent_trim_is_a_conflict_only_if_rows_are_gone(shard, is_conflict):
    exported = [("insert", shard, 0, 1), ("insert", 2, 1, 2), ("move_on", 2, TO_THE_END)]
    sent = [("trim", TO_A_COMMIT), ("proceed", TO_A_COMMIT)]
    crossed = [("insert", 2, 1, 4), ("merge", 0, 1), ("merge", 0, 0), ("proceed", TO_THE_END)]
    seen = play(SUMMING, [*exported, *sent, *crossed])
    assert ("crossed" in seen, "interrupted" in seen) == (True, is_conflict)


def test_offsets_that_are_not_sealed_would_lose_a_row_that_a_replica_fetches_late(monkeypatch):
    exported = [("insert_elsewhere", 1, 0, 0), ("insert", 1, 0, 1), ("move_on", 1, TO_THE_END)]
    raced = [("insert", 1, 0, 2), ("trim", TO_A_COMMIT), ("proceed", 2), ("fetch", 0)]
    play(REPLICATED, [*exported, *raced])
    monkeypatch.setattr(sealing, "is_sealed", lambda *_: True)
    with pytest.raises(BrokenInvariantError, match="are lost"):
        play(REPLICATED, [*exported, *raced])


def test_a_part_that_is_not_verified_again_would_lose_a_renumbered_row(monkeypatch):
    exported = [("insert", 1, 0, 0), ("move_on", 1, TO_THE_END)]
    raced = [("trim", TO_A_COMMIT), ("insert", 1, 0, 1), ("merge_unnumbered", 0, 0)]
    play(REPLICATED, [*exported, *raced])

    def trust(mover, cut):
        yield
        return None, True

    monkeypatch.setattr(Mover, "verify_mixed_parts", trust)
    with pytest.raises(BrokenInvariantError, match="are lost"):
        play(REPLICATED, [*exported, *raced])


def test_an_export_that_did_not_wait_would_be_a_conflict_on_the_other_replica(monkeypatch):
    inserted = [("insert", 1, 0, 0), ("insert_and_lag", 1, 0, 1)]
    steps = [*inserted, ("move_on", 1, TO_THE_END), ("fail_over",)]
    assert "changed" not in play(REPLICATED, steps)
    monkeypatch.setattr(Mover, "wait_for_replicas", lambda _: ())
    assert "changed" in play(REPLICATED, steps)


def test_a_renumbered_twin_is_not_taken_for_the_row_that_another_shard_has_deleted():
    exported = [("insert", 1, 0, 2), ("insert", 2, 0, 0), ("move_on", 2, TO_THE_END)]
    raced = [("trim", TO_A_COMMIT), ("proceed", 3), ("insert", 2, 0, 2), ("merge_unnumbered", 0, 0)]
    assert "interrupted" in play(REPLICATED, [*exported, *raced])


def test_a_seed_gives_one_history():
    assert generate(7) == generate(7) != generate(8)
