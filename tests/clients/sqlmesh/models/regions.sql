MODEL (
  name mesh.regions,
  kind INCREMENTAL_BY_TIME_RANGE (time_column event_date, lookback 2),
  partitioned_by toYYYYMM(event_date),
  start '2025-06-20',
);

SELECT
  e.event_date::Date AS event_date,
  c.region::Nullable(String) AS region,
  count()::UInt64 AS n,
  sum(e.revenue)::Decimal(38, 2) AS revenue
FROM db.events AS e
LEFT JOIN (SELECT code, region FROM db.countries WHERE code != 'DE') AS c ON e.country = c.code
WHERE e.event_date BETWEEN @start_ds AND @end_ds
GROUP BY e.event_date, c.region
SETTINGS join_use_nulls = 1
