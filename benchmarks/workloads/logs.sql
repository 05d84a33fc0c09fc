-- Six months of application logs. As in real ones, two wide columns hold most of the bytes.
CREATE TABLE $T
(
    d DateTime CODEC(Delta, ZSTD),
    service LowCardinality(String),
    severity Enum8('DEBUG' = 1, 'INFO' = 2, 'WARN' = 3, 'ERROR' = 4),
    pod LowCardinality(String),
    route LowCardinality(String),
    status UInt16 CODEC(ZSTD),
    duration_ms UInt32 CODEC(T64, ZSTD),
    trace_id FixedString(16),
    body String CODEC(ZSTD),
    attrs Map(LowCardinality(String), String) CODEC(ZSTD),
    INDEX by_trace trace_id TYPE bloom_filter(0.001) GRANULARITY 1,
    INDEX by_word body TYPE tokenbf_v1(65536, 3, 0) GRANULARITY 1
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(d)
ORDER BY (service, d);

INSERT INTO $T SELECT
    toDateTime('2025-01-01') + intDiv(number * 15552000, $ROWS),
    concat('svc', toString(intDiv(400, 10 + cityHash64(intDiv(number, 6), 1) % 390))),
    [2, 2, 2, 2, 2, 2, 2, 1, 1, 3, 3, 4][1 + cityHash64(number, 2) % 12],
    concat('pod-', toString(cityHash64(intDiv(number, 6), 3) % 12)),
    concat('/v1/r', toString(intDiv(300, 1 + cityHash64(intDiv(number, 6), 4) % 300))),
    if(cityHash64(number, 5) % 40 = 0, 500, 200),
    intDiv(2000000, 500 + cityHash64(number, 6) % 90000),
    sipHash128(intDiv(number, 6)),
    concat(
        ['handled', 'queued', 'retried', 'stored'][1 + number % 4], ' order ',
        toString(cityHash64(number, 7) % 100000000), ' for session ',
        lower(hex(sipHash128(number, 8))), ' in ', toString(cityHash64(number, 9) % 9000), ' us',
        if(number % 500009 = 77, ' deadlock', '')
    ),
    map(
        'request', lower(hex(sipHash128(number, 10))), 'span', lower(hex(cityHash64(number, 11))),
        'client', IPv4NumToString(toUInt32(cityHash64(number, 12))), 'zone', toString(number % 3)
    )
FROM numbers($ROWS);

-- case: volume
SELECT toDate(d) AS day, severity, count() FROM $T GROUP BY day, severity ORDER BY day, severity

-- case: error_rate
SELECT service, countIf(status >= 500), count() FROM $T GROUP BY service ORDER BY service

-- case: latency
SELECT route, quantileTiming(0.95)(duration_ms) AS p FROM $T WHERE service = 'svc3' GROUP BY route ORDER BY p DESC, route LIMIT 10

-- case: pods
SELECT pod, max(duration_ms), count() FROM $T WHERE severity = 'ERROR' GROUP BY pod ORDER BY pod

-- case: filter_values
SELECT DISTINCT route FROM $T ORDER BY route

-- case: slowest_rows
SELECT * FROM $T ORDER BY duration_ms DESC, d, body LIMIT 5

-- case: errors_of_a_day
SELECT d, body FROM $T WHERE service = 'svc9' AND status = 500 AND toDate(d) = '2025-02-11' ORDER BY d, body

-- case: one_trace
SELECT d, body, attrs FROM $T WHERE trace_id = sipHash128(toUInt64(77777)) ORDER BY d, body

-- case: rare_word
SELECT d, body FROM $T WHERE hasToken(body, 'deadlock') ORDER BY d, body

-- case: by_attribute
SELECT attrs['zone'] AS zone, count() FROM $T WHERE service = 'svc2' GROUP BY zone ORDER BY zone
