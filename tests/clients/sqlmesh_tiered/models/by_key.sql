MODEL (
  name mesh.by_key,
  kind INCREMENTAL_BY_UNIQUE_KEY (unique_key id),
  partitioned_by toYYYYMM(day),
  start '2025-01-01',
);

SELECT day::Date AS day, id::UInt64 AS id, amount::UInt64 AS amount
FROM db.feed
WHERE day BETWEEN @start_ds AND @end_ds
