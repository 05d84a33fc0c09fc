"""clickhouse-connect and its SQLAlchemy dialect get from the proxy what the oracle gives."""

import datetime

import clickhouse_connect
import pandas as pd
import pytest
import sqlalchemy as sa

from tests.support.proxy import proxy

ROWS = "SELECT * FROM events WHERE event_date IN ('2025-06-30', '2025-07-01') ORDER BY 2, 3"
ROLLUP = (
    "SELECT device, count() AS n, sum(revenue), max(user_id), uniq(user_id) FROM events "
    "WHERE event_date >= {since:Date} GROUP BY device ORDER BY device"
)
SINCE = {"since": datetime.date(2025, 3, 1)}


def connect(endpoint, **options):
    return clickhouse_connect.get_client(
        host="127.0.0.1", port=endpoint.port, database="db", **options
    )


@pytest.mark.parametrize(
    "options",
    [
        {"compress": "lz4"},
        {"compress": "zstd", "form_encode_query_params": True},
        {"compress": False},
        {"username": "bi", "password": "bi"},
    ],
    ids=["lz4", "zstd_and_form", "plain", "read_only"],
)
def test_rows_arrow_and_pandas(tiered, hybrid, pushed_down, options):
    with connect(tiered.oracle, **options) as oracle, connect(hybrid, **options) as client:
        for query in ((ROWS,), (ROLLUP, SINCE)):
            expected, actual = oracle.query(*query), client.query(*query)
            assert expected.result_rows and repr(actual.result_rows) == repr(expected.result_rows)
            assert actual.column_names == expected.column_names
            assert [t.name for t in actual.column_types] == [t.name for t in expected.column_types]
            pd.testing.assert_frame_equal(client.query_df(*query), oracle.query_df(*query))
            expected, actual = oracle.query_arrow(*query), client.query_arrow(*query)
            assert actual.schema == expected.schema
            assert repr(actual.to_pylist()) == repr(expected.to_pylist())
    assert pushed_down() == 3


@pytest.mark.parametrize(
    "compress",
    ["lz4", *(pytest.param(each, marks=pytest.mark.slow) for each in ("zstd", "gzip", "br"))],
)
def test_inserts(tiered, tmp_path, compress):
    name = f"visits_{compress}"
    tiered.oracle.sql(f"CREATE TABLE db.{name} AS db.events")
    tiered.initiator.sql(f"CREATE TABLE db.{name}_hot AS db.events_hot_local")
    config = tiered.config(name=f"db.{name}")
    config["tables"][f"db.{name}"]["segments"][0]["source"] = f"db.{name}_hot"
    recent = "event_date >= '2025-07-01'"
    summary = f"SELECT count(), sum(cityHash64(toString(tuple(*)))) FROM {name} WHERE {recent}"

    def insert(endpoint):
        with connect(endpoint, compress=compress) as client:
            client.insert(name, rows.result_rows, rows.column_names)
            client.insert_df(name, frame)
            client.insert_arrow(name, arrow)
            return client.query(summary).result_rows

    with connect(tiered.oracle) as oracle:
        rows = oracle.query(f"SELECT * FROM events WHERE {recent} LIMIT 20000")
        frame = oracle.query_df(
            f"SELECT event_date, user_id, url FROM events WHERE {recent} LIMIT 9"
        )
        arrow = oracle.query_arrow(f"SELECT event_date, url FROM events WHERE {recent} LIMIT 9")
    with proxy(config, tmp_path) as hybrid:
        actual = insert(hybrid)
    assert actual == insert(tiered.oracle) and actual[0][0] == 20018


def test_sqlalchemy(tiered, hybrid, pushed_down):
    def use(endpoint):
        engine = sa.create_engine(f"clickhousedb://default:@127.0.0.1:{endpoint.port}/db")
        inspector = sa.inspect(engine)
        assert "events" in inspector.get_table_names("db") + inspector.get_view_names("db")
        columns = [(c["name"], str(c["type"])) for c in inspector.get_columns("events", "db")]
        events = sa.Table("events", sa.MetaData(schema="db"), autoload_with=engine)
        query = (
            sa.select(events.c.country, sa.func.count(), sa.func.sum(events.c.revenue))
            .where(
                events.c.event_date.between(datetime.date(2025, 6, 1), datetime.date(2025, 8, 1))
            )
            .group_by(events.c.country)
            .order_by(events.c.country)
        )
        with engine.connect() as connection:
            rows = connection.execute(query).all()
        engine.dispose()
        return columns, rows

    columns, rows = use(hybrid)
    assert rows and (columns, rows) == use(tiered.oracle)
    assert pushed_down() == 1
