"""Every family of aggregates that is split gives the plain table's answer."""

import pytest

from tests.answers.compare import route, same_answer
from tests.support.query_log import flush_log

EXACT = [
    "sumWithOverflow(status), sumKahan(score), sumCount(status), avgWeighted(status, status)",
    "sumMap([status], [revenue]), minMap([status], [duration_ms]), maxMap(map(device, url))",
    "sumMapFiltered([200, 404])([status], [1]), sumMapWithOverflow([status], [status])",
    "argAndMin(url, event_time), argAndMax(score, event_time), sumArgMax(status, event_date)",
    "uniqCombined64(url), uniqHLL12(session_id), uniqUpTo(2)(status), uniq(tags, props)",
    "groupBitAnd(status), groupBitOr(status), groupBitmap(user_id), uniqExactArray(tags)",
    "round(stddevPop(score), 6), round(covarSamp(score, status), 5), round(corr(score, status), 8)",
    "round(skewPop(score), 6), round(kurtSamp(score), 6), round(entropy(status), 8)",
    "round(regr_slope(score, status), 8), round(simpleLinearRegression(status, status % 7).1, 6)",
    "round(cramersV(status, country), 8), round(theilsU(status, country), 8)",
    "quantileExactLow(0.3)(score), quantilesExactInclusive(0.2)(status), medianExactHigh(score)",
    "quantileTiming(0.9)(status), quantileBFloat16(0.5)(score), quantileDD(0.01, 0.5)(status)",
    "quantileInterpolatedWeighted(0.4)(status, 2), groupArraySorted(2)(url)",
    "sequenceCount('(?1)(?2)')(event_time, status = 500, status = 404), retention(status = 500, 1)",
    "maxIntersections(toUInt32(event_time), toUInt32(event_time + 9000))",
    "intervalLengthSum(event_time, event_time + 90), boundingRatio(event_time, status)",
    "round(rankCorr(status, duration_ms), 8), round(welchTTest(status, duration_ms % 2).1, 6)",
    "sumResample(200, 600, 100)(1, status), countForEach(tags), maxOrDefaultIf(url, 0)",
    "uniqDistinct(status), avgDistinctIf(status, score > 9), toTypeName(uniqIfState(url, 1))",
]
APPROXIMATE = "quantile(0.5)(status), median(status), topK(1)(status), quantileTDigest(0.3)(status)"


@pytest.mark.parametrize("calls", [*EXACT, APPROXIMATE])
@pytest.mark.parametrize("where", ["1", "monthName(event_date) = 'March'"])
def test_split_aggregates(tiered, hybrid, calls, where):
    sql = f"SELECT {calls} FROM db.events WHERE {where}"
    assert route(same_answer(tiered.oracle, hybrid, sql)) == ("pushdown", "hot,cold")


@pytest.mark.parametrize("where", ["1", "monthName(event_date) = 'March'", "status = 999"])
def test_arithmetic_that_clickhouse_moves_out_of_an_aggregate(tiered, hybrid, where):
    calls = (
        "min(status + 1), max(7 - status), max(revenue / 3), min(score + 1), min(device), "
        "min(event_date + 1), sum(revenue / 3), avg(revenue / 7), sum(status + 1), avg(status * 2)"
    )
    sql = f"SELECT {calls} FROM db.events WHERE {where}"
    assert route(same_answer(tiered.oracle, hybrid, sql))[0] == "pushdown"
    for subtotals in ("device WITH TOTALS", "GROUPING SETS ((device), ())"):
        same_answer(tiered.oracle, hybrid, f"{sql} GROUP BY {subtotals}", ordered=False)


@pytest.mark.parametrize(
    "key", ["status IS NOT NULL", "score IS NULL", "toTypeName(url)", "status > 1 OR 1", "7"]
)
def test_a_key_that_clickhouse_may_take_for_a_constant(tiered, hybrid, key):
    for where in ("1", "status = 999"):
        for keys in ("ALL", "k"):
            sql = f"SELECT {key} AS k, count() FROM db.events WHERE {where} GROUP BY {keys}"
            same_answer(tiered.oracle, hybrid, sql, ordered=False)


def test_shards_send_partial_results_from_their_projections(tiered, hybrid):
    sql = "SELECT country, count(), sum(revenue) FROM db.events GROUP BY country"
    hybrid.sql(sql, query_id="from-projections")
    far = tiered.shards[1]
    flush_log(far)
    sent, projections = far.sql(
        "SELECT result_rows, projections FROM system.query_log "
        "WHERE initial_query_id = 'from-projections' AND type = 'QueryFinish'"
    ).split("\t")
    assert int(sent) < 20
    assert "daily" in projections
