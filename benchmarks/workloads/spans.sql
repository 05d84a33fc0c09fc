-- Six months of multi-tenant spans. A few tenants are large, and most are small.
CREATE TABLE $T
(
    d DateTime64(3),
    tenant_id UInt32,
    service LowCardinality(String),
    level Enum8('debug' = 1, 'info' = 2, 'warn' = 3, 'error' = 4),
    trace_id String,
    user_id UInt64,
    duration_ms UInt32,
    body String,
    attrs Map(LowCardinality(String), String),
    INDEX by_trace trace_id TYPE bloom_filter(0.001) GRANULARITY 1,
    PROJECTION daily
    (
        SELECT toDate(d), service, level, count(), sum(duration_ms), uniq(user_id)
        GROUP BY toDate(d), service, level
    )
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(d)
ORDER BY (tenant_id, d);

INSERT INTO $T SELECT
    toDateTime64('2025-01-01', 3) + number * (15552000 / $ROWS),
    intDiv(100000, 50 + cityHash64(number, 1) % 5000),
    concat('svc', toString(cityHash64(number, 2) % 40)),
    [2, 2, 2, 2, 2, 1, 3, 4][1 + cityHash64(number, 3) % 8],
    lower(hex(sipHash128(intDiv(number, 4)))),
    cityHash64(cityHash64(number, 4) % 200000),
    cityHash64(number, 5) % 3000,
    concat('GET /api/v1/item/', toString(cityHash64(number, 6) % 100000), ' done'),
    map('pod', concat('p', toString(number % 300)), 'zone', toString(number % 3))
FROM numbers($ROWS);

-- case: one_trace
SELECT * FROM $T WHERE trace_id = lower(hex(sipHash128(toUInt64(77777)))) ORDER BY d

-- case: one_tenant_by_day
SELECT toDate(d) AS day, count(), max(body) FROM $T WHERE tenant_id = 301 GROUP BY day ORDER BY day

-- case: one_tenant_rows
SELECT * FROM $T WHERE tenant_id = 301 AND d >= '2025-03-03' AND d < '2025-03-10' ORDER BY d LIMIT 100

-- case: count
SELECT count() FROM $T

-- case: by_service
SELECT service, count(), sum(duration_ms) FROM $T GROUP BY service ORDER BY service

-- case: errors_by_day
SELECT toDate(d) AS day, count() FROM $T WHERE level = 'error' GROUP BY day ORDER BY day

-- case: users_by_level
SELECT level, uniq(user_id) FROM $T WHERE service = 'svc7' GROUP BY level ORDER BY level

-- case: slow_by_service
SELECT service, level, max(duration_ms) FROM $T WHERE duration_ms > 2000 GROUP BY 1, 2 ORDER BY 1, 2

-- case: text_search
SELECT count() FROM $T WHERE body LIKE '%item/4242 %'

-- case: one_user
SELECT count(), min(d) FROM $T WHERE user_id = cityHash64(toUInt64(4242))

-- case: almost_unique_groups
SELECT user_id, d, count() AS n, avg(duration_ms) FROM $T GROUP BY 1, 2 ORDER BY n DESC, 1, 2 LIMIT 10
