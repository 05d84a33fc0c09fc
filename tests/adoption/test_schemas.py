"""Tables shaped like those of well-known products, tiered in place from `init` to `trim`."""

import pytest
from click.testing import CliRunner

from hybridproxy.cli import main
from hybridproxy.embedded.node import wait_until
from tests.support.older import older
from tests.support.proxy import proxy

TIME = "toDateTime('2025-01-01 00:00:00') + number * 9000"
# The table, its rows (of which $V is the version), and its typical queries.
SHAPES = {
    "traces": (
        """(Timestamp DateTime64(9), TraceId String, Service LowCardinality(String), Duration
        UInt64,
        Attributes Map(LowCardinality(String), String),
        Events Nested(Timestamp DateTime64(9), Name LowCardinality(String)),
        INDEX trace TraceId TYPE bloom_filter(0.001), INDEX keys mapKeys(Attributes) TYPE
        bloom_filter)
        ENGINE = MergeTree PARTITION BY toDate(Timestamp) - toDayOfMonth(Timestamp)
        ORDER BY (Service, toDateTime(Timestamp))""",
        f"""toDateTime64({TIME}, 9) + toIntervalNanosecond(number) AS t, hex(number % 300),
        toString(number % 3), number + $APART, map('k', toString(number % 5)), [t], ['e']""",
        [
            "* FROM $T WHERE TraceId = '2A' ORDER BY Timestamp",
            "toStartOfMonth(Timestamp) m, max(Duration) FROM $T WHERE Attributes['k'] = '1' "
            "GROUP BY m ORDER BY m",
            "count(), max(Timestamp) FROM $T WHERE Timestamp < '2025-01-20 03:00:00.5'",
            "min(Timestamp) FROM $T SETTINGS session_timezone = 'America/Lima'",
        ],
    ),
    "logs": (
        """(Timestamp DateTime64(9), TimestampTime DateTime DEFAULT toDateTime(Timestamp),
        raw String EPHEMERAL '', size UInt32 DEFAULT length(raw), Body JSON(level UInt8))
        ENGINE = MergeTree PARTITION BY toYYYYMM(TimestampTime) ORDER BY TimestampTime""",
        f"""{TIME} AS t, t, number + $APART,
        '{{"level":' || toString(number % 4) || ',"took":{{"s":1.0}}}}'""",
        [
            "Body.level, sum(Body.took.s.:Float64), sum(size) FROM $T GROUP BY 1 ORDER BY 1",
            "Body.^took FROM $T ORDER BY Timestamp LIMIT 2",
        ],
    ),
    "product_events": (
        """(team UInt32, timestamp DateTime64(6, 'UTC'), uuid UUID, written UInt32)
        ENGINE = ReplacingMergeTree(written) PARTITION BY toYYYYMM(timestamp)
        ORDER BY (team, toDate(timestamp), cityHash64(uuid)) SAMPLE BY cityHash64(uuid)""",
        f"number % 4, {TIME}, reinterpretAsUUID(sipHash128(number)), $V",
        [
            "team, count(), sum(written) FROM $T FINAL GROUP BY 1 ORDER BY 1",
            "count() FROM $T FINAL SAMPLE 20000000",
        ],
    ),
    "errors": (
        """(project UInt64, timestamp DateTime, id UInt64, retention UInt16, deleted UInt8)
        ENGINE = ReplacingMergeTree(deleted) PARTITION BY (retention, toYYYYMM(timestamp))
        ORDER BY (project, toStartOfDay(timestamp), id)""",
        f"number % 2, {TIME}, number, 30 * $V, $V - 1",
        ["count(), sum(retention) FROM $T FINAL WHERE deleted = 0", "count() FROM $T FINAL"],
    ),
    "observations": (
        """(id String, start DateTime64(3), cost Map(String, Decimal(18, 12)), event UInt8,
        is_deleted UInt8)
        ENGINE = ReplacingMergeTree(event, is_deleted) PARTITION BY toYYYYMM(start)
        ORDER BY (toDate(start), id)""",
        f"toString(number), {TIME}, map('in', 0.25), $V, number % 5 < $V",
        ["count(), sum(cost['in']) FROM $T FINAL"],
    ),
    "sessions": (
        """(site UInt64, start DateTime, id UInt64, views UInt32, sign Int8)
        ENGINE = VersionedCollapsingMergeTree(sign, views) PARTITION BY toYYYYMM(start)
        ORDER BY (site, toDate(start), id)""",
        f"number % 3, {TIME}, number, 1, 3 - 2 * $V",
        ["sum(sign), sum(views * sign) FROM $T", "count() FROM $T FINAL"],
    ),
    "prices": (
        "(price UInt32, date Date, town LowCardinality(String)) ENGINE = MergeTree "
        "ORDER BY (town, price)",
        f"number + $V, {TIME}, toString(number % 9)",
        ["toMonth(date) m, round(avg(price)) FROM $T GROUP BY m ORDER BY m"],
    ),
    "metrics": (
        """(day Date, name String, hits UInt64, statusMap Nested(code UInt16, n UInt32),
        users AggregateFunction(uniq, UInt64)) ENGINE = SummingMergeTree PARTITION BY name
        ORDER BY (day, name)""",
        f"{TIME}, toString(number % 2), 1, [200 + $V], [1], initializeAggregation('uniqState', "
        "number * $V)",
        [
            "day, name, hits, statusMap.code, statusMap.n, finalizeAggregation(users) "
            "FROM $T FINAL ORDER BY 1, 2 LIMIT 9"
        ],
    ),
}


@pytest.mark.slow
def test_a_database_is_tiered_in_place_and_answers_as_before(node, tmp_path):
    tier_every_shape(node, tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("version", ["25.8", "26.3"])
def test_the_same_on_a_long_term_release(version, tmp_path):
    """Their embedded builds keep no query log, whatever their configuration says. So no late row
    may equal a trimmed one: nothing could tell it from a restored one."""
    with older(version, tmp_path / "server") as node:
        node.sql("CREATE DATABASE plain")
        tier_every_shape(node, tmp_path, "cache: {max_size: 0}\n", has_query_log=False)


def tier_every_shape(node, tmp_path, keys="", has_query_log=True):
    path, catalog = tmp_path / "hybrid.yaml", ["--warehouse", f"file://{node.folder}/shapes"]

    def command(*words, fails=False):
        result = CliRunner().invoke(main, [*words, "--config", str(path)], catch_exceptions=False)
        assert result.exit_code == int(fails), result.output
        return result.output

    def insert(version, rows):
        apart = "0" if has_query_log else "$V"  # with 0, some late rows equal trimmed ones
        for name, (_, template, _) in SHAPES.items():
            values = template.replace("$APART", apart)
            for database in ("shapes", "plain"):
                select = f"SELECT {values.replace('$V', version)} FROM numbers({rows})"
                node.sql(f"INSERT INTO {database}.{name} {select}")

    def compare():
        for name, query in ((name, q) for name, shape in SHAPES.items() for q in shape[2]):
            query = f"SELECT {query.replace('$T', name)} FORMAT TSVWithNamesAndTypes"
            assert hybrid.sql(query, database="shapes") == node.sql(query, database="plain")

    node.sql("CREATE DATABASE shapes")
    node.sql(
        "CREATE TABLE shapes.users (id UInt8, at Date) ENGINE = ReplacingMergeTree ORDER BY id"
    )
    for name, (definition, *_) in SHAPES.items():
        for database in ("shapes", "plain"):
            node.sql(f"CREATE TABLE {database}.{name} {definition}")
    insert("1", 1000)
    said = command("init", "shapes", "--url", node.url, *catalog)
    assert f"{len(SHAPES)} tables in place" in said
    assert "shapes.users: The rows of shapes.users cannot be moved" in said
    text = path.read_text().replace("8124", "$LISTEN").replace("8125", "$ADMIN")
    text = text.replace(":9124", ":$NATIVE")
    with proxy(text + keys + "trim_grace: 4s\n", tmp_path) as hybrid:
        path = hybrid.config
        said = command("check", fails=not has_query_log)
        assert ("needs system.query_log" in said) != has_query_log
        for verb, *words in [("move", "hot_from", "2025-03-10"), ("trim",)]:
            for name in SHAPES:
                command(verb, f"shapes.{name}", *words)
        compare()
        insert("2", 15)
        compare()
        for name in SHAPES:
            command("move", f"shapes.{name}", "hot_from", "2025-03-10")
        compare()


def test_init_offers_what_a_default_column_is_derived_from(node, tmp_path):
    node.sql(f"CREATE TABLE db.offered {SHAPES['logs'][0]}")
    words = ["init", "db.offered", "--in-place", "--url", node.url, "-c", str(tmp_path / "f.yaml")]
    assert CliRunner().invoke(main, words).exit_code == 0
    assert (
        '# derived: {TimestampTime: "toDateTime(Timestamp)"}' in (tmp_path / "f.yaml").read_text()
    )


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["seconds", "milliseconds"])
def test_keep_hot_on_a_time_that_is_an_integer(tiering, unit):
    scale = 1000 if unit == "milliseconds" else 1
    table = tiering(
        columns="at UInt64",
        engine="MergeTree ORDER BY at",
        key="at",
        start="0",
        table_keys={"keep_hot": "10 days", "time_unit": unit},
    ).fill(f"SELECT toUInt32(toDateTime(today() - number)) * {scale} FROM numbers(40)")
    hot = f"SELECT total_rows FROM system.tables WHERE name = '{table.stem}_local'"
    midnights = f"SELECT today() - toDate(toDateTime(intDiv(max(at), {scale}))) FROM {table.plain}"

    def is_trimmed():
        """If midnight has passed since the insert, the move may have taken one more day."""
        return int(table.sql(hot)) in (11, 11 - int(table.sql(midnights)))

    with proxy(table.config(), table.folder):
        wait_until(is_trimmed, "the move and the trim")
    table.assert_right()
