MODEL (
  name mesh.whole,
  kind FULL,
  partitioned_by toYYYYMM(day),
  start '2025-01-01',
);

SELECT day::Date AS day, id::UInt64 AS id, amount::UInt64 AS amount
FROM db.feed
