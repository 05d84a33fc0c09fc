-- Six months of a shop's orders. They are looked up by a UUID and by a UInt64, and each has a document.
CREATE TABLE $T
(
    d DateTime,
    shop UInt16,
    order_id UUID,
    customer UInt64,
    country LowCardinality(String),
    state Enum8('placed' = 1, 'paid' = 2, 'sent' = 3, 'returned' = 4),
    items UInt8,
    total Decimal(12, 2),
    document String CODEC(ZSTD),
    INDEX by_order order_id TYPE bloom_filter(0.001) GRANULARITY 1,
    INDEX by_customer customer TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(d)
ORDER BY (shop, d);

INSERT INTO $T SELECT
    toDateTime('2025-01-01') + intDiv(number * 15552000, $ROWS),
    intDiv(2000, 10 + cityHash64(number, 1) % 990),
    reinterpretAsUUID(sipHash128(number)),
    intHash64(cityHash64(number, 2) % intDiv($ROWS, 3)),
    ['DE', 'DE', 'US', 'US', 'US', 'FR', 'JP', 'BR', 'IN'][1 + cityHash64(number, 3) % 9],
    [3, 3, 3, 3, 3, 3, 2, 2, 1, 4][1 + cityHash64(number, 4) % 10],
    1 + intDiv(12, 1 + cityHash64(number, 5) % 40),
    toDecimal64(intDiv(900000, 10 + cityHash64(number, 6) % 900), 2) / 100,
    concat(
        '{"payment":"', lower(hex(sipHash128(number, 7))), '","parcel":"',
        base64Encode(concat(sipHash128(number, 8), sipHash128(number, 9))), '","coupon":"',
        ['', '', '', 'SPRING', 'WELCOME'][1 + cityHash64(number, 10) % 5], '"}'
    )
FROM numbers($ROWS);

-- case: revenue
SELECT toStartOfWeek(d) AS week, sum(total) FROM $T WHERE state != 'returned' GROUP BY week ORDER BY week

-- case: returns
SELECT country, countIf(state = 'returned'), count() FROM $T GROUP BY country ORDER BY country

-- case: top_shops
SELECT shop, sum(total) AS revenue FROM $T GROUP BY shop ORDER BY revenue DESC, shop LIMIT 10

-- case: one_shop
SELECT toDate(d) AS day, count(), sum(items) FROM $T WHERE shop = 17 GROUP BY day ORDER BY day

-- case: baskets
SELECT items, count(), max(total) FROM $T WHERE country = 'JP' GROUP BY items ORDER BY items

-- case: one_order
SELECT * FROM $T WHERE order_id = reinterpretAsUUID(sipHash128(toUInt64(123456)))

-- case: one_customer
SELECT d, total, document FROM $T WHERE customer = intHash64(4711) ORDER BY d

-- case: customers
SELECT uniqExact(customer) FROM $T WHERE d >= '2025-03-01' AND d < '2025-03-08'

-- case: coupons
SELECT JSONExtractString(document, 'coupon') AS coupon, count() FROM $T WHERE shop = 5 GROUP BY coupon ORDER BY coupon

-- case: page_of_a_shop
SELECT * FROM $T WHERE shop = 3 AND d < '2025-04-15' ORDER BY d DESC, order_id LIMIT 50
