-- Six months of sensor readings. No column is wide, so a tenth of the disk holds few of them.
CREATE TABLE $T
(
    d DateTime CODEC(DoubleDelta, ZSTD),
    site LowCardinality(String),
    sensor UInt32,
    firmware LowCardinality(String),
    celsius Float32,
    humidity Float32,
    millivolts UInt16,
    signal Int8
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(d)
ORDER BY (site, sensor, d);

INSERT INTO $T SELECT
    toDateTime('2025-01-01') + intDiv(intDiv(number, 2000) * 2000 * 15552000, $ROWS),
    concat('site-', toString(number % 2000 % 25)),
    number % 2000,
    concat('2.', toString(number % 2000 % 4 + intDiv(number * 3, $ROWS))),
    round(18 + 6 * sin(number / 30000) + cityHash64(number, 1) % 400 / 100, 2),
    round(40 + cityHash64(number, 2) % 3000 / 100, 2),
    3300 - intDiv(number * 500, $ROWS) - cityHash64(number, 3) % 60,
    -40 - toInt16(cityHash64(number, 4) % 50)
FROM numbers($ROWS);

-- case: by_site
SELECT site, min(celsius), max(celsius), count() FROM $T GROUP BY site ORDER BY site

-- case: by_day
SELECT toDate(d) AS day, max(humidity) FROM $T GROUP BY day ORDER BY day

-- case: one_sensor
SELECT d, celsius, humidity FROM $T WHERE site = 'site-7' AND sensor = 107 ORDER BY d

-- case: one_site
SELECT toStartOfWeek(d) AS week, min(millivolts) FROM $T WHERE site = 'site-3' GROUP BY week ORDER BY week

-- case: one_day
SELECT site, max(celsius) FROM $T WHERE d >= '2025-02-10' AND d < '2025-02-11' GROUP BY site ORDER BY site

-- case: weak_signals
SELECT sensor, count() AS n FROM $T WHERE signal < -87 GROUP BY sensor ORDER BY n DESC, sensor LIMIT 10

-- case: last_seen
SELECT site, max(d), uniqExact(sensor) FROM $T GROUP BY site ORDER BY site

-- case: firmwares
SELECT firmware, count(), min(d) FROM $T GROUP BY firmware ORDER BY firmware

-- case: hottest
SELECT * FROM $T ORDER BY celsius DESC, d, sensor LIMIT 10

-- case: latest
SELECT * FROM $T WHERE site = 'site-7' ORDER BY d DESC, sensor LIMIT 20
