-- A year of made-up events, up to today.
CREATE DATABASE db;

CREATE TABLE db.events_hot (event_date Date, user_id UInt64, country String, revenue Decimal(18, 2))
ENGINE = MergeTree PARTITION BY toYYYYMM(event_date) ORDER BY (event_date, user_id);

INSERT INTO db.events_hot
SELECT
    today() - number % 365,
    cityHash64(number % 50000),
    ['US', 'DE', 'JP', 'BR'][1 + number % 4],
    toDecimal64(number % 5000, 2) / 100
FROM numbers(1000000);
