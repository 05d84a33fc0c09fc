"""Answer the ledger's questions from ClickHouse and Iceberg."""

from __future__ import annotations

from typing import Any, TypeVar

from hybridproxy.iceberg.table import FILE_PREFIX
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger import questions
from hybridproxy.ledger.questions import Asking, Question
from hybridproxy.mover.damage import from_storage
from hybridproxy.mover.mutation import last_other_mutations
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.comparison import Comparison
from hybridproxy.mover.ranges.losses import unexplained_losses
from hybridproxy.sql.quote import literal
from hybridproxy.tables.handover import mirrored
from hybridproxy.tables.offsets import up_to
from hybridproxy.tables.validate.coverage import key_tuple

_T = TypeVar("_T")


async def decide(pair: TierPair, decision: Asking[_T]) -> _T:
    """Run a decision to its end, and read what it asks for."""
    comparisons: dict[str, Comparison] = {}
    answer = None
    while True:
        try:
            question = decision.send(answer)
        except StopIteration as end:
            result: _T = end.value
            return result
        if question.where not in comparisons:
            comparisons[question.where] = await pair.comparison(question.where)
        answer = await _answer(pair, comparisons[question.where], question)


def served_key(pair: TierPair) -> str:
    return key_tuple(pair.definition, pair.cold_predicate)


async def _answer(pair: TierPair, comparison: Comparison, question: Question[Any]) -> Any:
    source = pair.source
    match question:
        case questions.HotRanges(only):
            return await comparison.ranges(only)
        case questions.PartsUpToOffsets(ranges):
            return await comparison.parts_up_to_offsets(ranges)
        case questions.UnexplainedLosses(ranges, since):
            async with pair.servers() as servers:
                return await unexplained_losses(source, servers, ranges, since)
        case questions.OtherMutations():
            async with pair.servers() as servers:
                return await last_other_mutations(source, servers)
        case questions.HotChecksums(ranges):
            return await comparison.hot_checksums(ranges)
        case questions.HasFreedRows(one, already_cold, offsets):
            within = comparison.holds([one], source.hot_range_id)
            freed = up_to(offsets, source.shard)
            rows = f"FROM {source.table.sql} WHERE {within} AND ({already_cold}) AND {freed}"
            return bool((await comparison.total(rows, checksum=False)).rows)
        case questions.LakeExists():
            return bool(comparison.iceberg)
        case questions.LakeFiles():
            assert pair.lake
            return list((await in_thread(pair.lake.contents)).data)
        case questions.LakeChecksums(some, hashed):
            within = "1" if some is None else comparison.holds(some)
            return await comparison.cold_checksums(within, checksum=hashed)
        case questions.OwnFileCounts():
            ours = f"position(_path, {literal('/' + FILE_PREFIX)}) > 0"
            return await comparison.cold_checksums(ours, checksum=False)
        case questions.MirrorChecksums(records):
            return await comparison.cold_checksums(mirrored(records, source.range_id))
        case questions.MirrorChecksum(one, record):
            return await comparison.total(comparison.mirror(one, record))
        case questions.MirrorDifference(one, record, live_only, by_time):
            mirror = comparison.mirror(one, record)
            if live_only:
                mirror += f" AND NOT ({source.merging.hidden or 0})"
            return await comparison.difference(one, mirror, served_key(pair) if by_time else "")
        case questions.SharedRows(one):
            return await comparison.shared_rows(one)
        case questions.LackingRows(one):
            return await (await from_storage(pair, question.where)).lacking_rows(one)
        case questions.WinningKeys(one):
            return await comparison.winning_keys(one)
    raise NotImplementedError(type(question).__name__)
