"""Prints what ibis sees at the port that is given."""

import datetime
import sys

import ibis

connection = ibis.clickhouse.connect(host="127.0.0.1", port=int(sys.argv[1]), database="db")
assert "events" in connection.list_tables()
events = connection.table("events")
summer = events.filter(events.event_date >= datetime.date(2025, 6, 1))
rollup = summer.group_by("country").agg(n=summer.count(), revenue=summer.revenue.sum())
latest = events.select("event_time", "user_id", "url").order_by(ibis.desc("event_time"), "user_id")

print(events.schema())
print(events.count().execute())
print(rollup.order_by("country").execute().to_csv())
print(latest.limit(5).to_pyarrow().to_pylist())
