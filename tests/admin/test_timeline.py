"""Any table can be drawn: by time, by a number, or by its rows alone."""

from datetime import UTC, datetime

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hybridproxy.model import TableName
from hybridproxy.observability.admin.timeline import MAX_TICKS, lay_out
from hybridproxy.tables.status.model import SegmentStatus, TableStatus, WatermarkStatus

NAME = TableName("db", "t")


def drawn(kind, first, mark, last):
    watermark = WatermarkStatus("w", kind, "now", "later", mark, last, "held")
    segment = SegmentStatus(
        "hot",
        first_number=first,
        last_number=last,
        served_first_number=max(first, mark),
        served_last_number=last,
    )
    return lay_out(TableStatus(NAME, (watermark,), (segment,), axis="key"))


@pytest.mark.parametrize(
    ("kind", "first", "last", "labels"),
    [
        ("Date", "2025-01-01", "2025-03-31", "02 Jan,16 Jan,30 Jan,13 Feb,27 Feb,13 Mar,27 Mar"),
        ("Date", "2025-01-15", "2025-05-20", "Feb 2025,Mar 2025,Apr 2025,May 2025"),
        ("Date32", "1990-06-01", "2025-01-01", "1995,2000,2005,2010,2015,2020,2025"),
        ("DateTime", "2025-01-01 10:20", "2025-01-01 12:10", "01 Jan 11:00,01 Jan 12:00"),
    ],
)
def test_time_is_marked_at_round_moments(kind, first, last, labels):
    low, high = (datetime.fromisoformat(t).replace(tzinfo=UTC).timestamp() for t in (first, last))
    assert [tick.label for tick in drawn(kind, low, low, high).ticks] == labels.split(",")


def test_a_segment_is_served_from_its_watermark_on():
    timeline = drawn("UInt64", 0, 2500, 9999)
    (lane,), (published, desired) = timeline.lanes, timeline.marks
    assert lane.served.x == published.x
    assert lane.served.width == pytest.approx(0.75 * lane.stored.width)
    assert (published.label, desired.label) == ("w now", "held later")
    assert [tick.label for tick in timeline.ticks][:3] == ["0", "2,000", "4,000"]


def test_a_far_watermark_does_not_squeeze_the_data():
    timeline = drawn("DateTime", 1.7e9, 0, 1.8e9)
    assert timeline.lanes[0].stored.width > 90
    assert timeline.marks[0][:2] == (timeline.lanes[0].stored.x, "← w now")


def test_without_an_axis_the_bars_count_rows():
    segments = (SegmentStatus("a", rows=200, served_rows=50), SegmentStatus("b"))
    counted, unknown = lay_out(TableStatus(NAME, segments=segments)).lanes
    assert (counted.stored.width, counted.served.width) == (100, 25)
    assert unknown.stored is unknown.served is None


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@example("Float64", [0, 1, float("inf")])
@given(
    st.sampled_from(["Date", "DateTime", "DateTime64(9)", "Int128"]),
    st.lists(st.floats(-1e20, 1e20), min_size=3, max_size=3).map(sorted),
)
def test_everything_stays_on_the_page(kind, numbers):
    timeline = drawn(kind, *numbers)
    bars = [bar for lane in timeline.lanes for bar in (lane.stored, lane.served) if bar]
    assert len(timeline.ticks) <= MAX_TICKS + 1
    assert all(0 <= each.x <= 100 for each in (*bars, *timeline.marks, *timeline.ticks))
    assert all(bar.x + bar.width <= 100 for bar in bars)
