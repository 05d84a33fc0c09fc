"""S3, with a SQL catalog and with a REST catalog."""

import re
import signal

import pytest
from pyarrow.fs import FileSelector

from hybridproxy.embedded.node import running, shards, wait_until
from tests.mover.mortal import Mortal
from tests.mover.store import KEY, REGION, SECRET, Store
from tests.mover.tiering import KEEPER, STEADY, Tiering
from tests.support.duck import duck
from tests.support.programs import ROOT
from tests.support.proxy import proxy, write_config

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))
    try:
        store.start()
        store.shell("s3tables.bucket -create -name warehouse -account 000000000000")
        store.files().create_dir("plain")
        yield store
    finally:
        store.stop()


@pytest.fixture(params=["sql", "rest"])
def table(request, store, tiering):
    catalog = {
        "sql": {"uri": f"sqlite:///{store.folder}/catalog.db", "warehouse": "s3://plain/lake"},
        "rest": {"uri": store.catalog_url, "warehouse": "s3://warehouse/"},
    }[request.param]
    return tiering(catalog={"type": request.param, **catalog, **store.properties}).fill()


def assert_no_strays(table, store):
    iceberg = table.iceberg()
    folder = FileSelector(f"{iceberg.location().removeprefix('s3://')}/data", recursive=True)
    stored = {f"s3://{file.path}" for file in store.files().get_file_info(folder) if file.is_file}
    assert stored == {task.file.file_path for task in iceberg.scan().plan_files()}


def test_the_whole_cycle_tells_no_secret(table, store):
    with proxy(table.config(), table.folder) as hybrid, table.busy(hybrid):
        said = table.move("2025-03-15") + table.trim()
        table.insert("('2025-01-05', 41, 'late')")
        assert Mortal(table, "move", "hot_from", "2025-04-01", at="preview").wait() < 0
        said += table.move("2025-04-01") + table.trim()
    table.assert_right()
    assert table.hot_partitions()[1] == ["202504"]
    assert_no_strays(table, store)
    table.sql("SYSTEM FLUSH LOGS")
    said += table.sql("SELECT query, exception, Settings FROM system.query_log")
    said += (
        table.sql("SELECT create_table_query, comment FROM system.tables") + hybrid.log.read_text()
    )
    assert "icebergS3" in said
    assert SECRET not in said


def test_a_file_system_cache_spares_the_store_until_an_erasure(store, tmp_path):
    [node] = shards(tmp_path, 1, users=KEEPER)
    node.extra_config = (
        f"<filesystem_caches_path>{tmp_path}/caches/</filesystem_caches_path><filesystem_caches>"
        "<lakes><path>lakes</path><max_size>1Gi</max_size></lakes></filesystem_caches>"
    )
    catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/c.db", "warehouse": "s3://plain/lake"}
    query = "SELECT note FROM {} WHERE id = 77"
    cached = "SELECT DISTINCT key FROM system.filesystem_cache"
    with running([node]):
        node.sql("CREATE DATABASE db")
        table = Tiering([node], "cachedx", cluster="", catalog={**catalog, **store.properties})
        table.create().fill().move("2025-03-01")
        table.trim()
        assert not node.sql(cached)
        with proxy(table.config() | STEADY, table.folder) as hybrid:
            assert hybrid.sql(query.format(table.name)) == "77\n"
        assert node.sql(cached)
        table.run("delete", "--where", "id = 77", "--erase")
        assert not node.sql(cached)


def test_duckdb_reads_the_same_rows_after_a_delete_and_after_upkeep(table, store):
    reader = duck("httpfs")
    reader.execute(
        f"CREATE SECRET (TYPE s3, KEY_ID '{KEY}', SECRET '{SECRET}', REGION '{REGION}', "
        f"ENDPOINT '127.0.0.1:{store.ports['s3.port']}', URL_STYLE 'path', USE_SSL false)"
    )

    def compare():
        table.assert_right()
        scan = "SELECT count(*), sum(id) FROM iceberg_scan(?)"
        found = reader.execute(scan, [table.iceberg().metadata_location]).fetchone()
        expected = table.sql(f"SELECT count(), sum(id) FROM {table.plain} WHERE day < '2025-02-20'")
        assert list(map(str, found)) == expected.split()

    for day in ("02-05", "02-10", "02-20"):
        table.move(f"2025-{day}")
    table.trim()
    table.run("delete", "--where", "id % 7 = 3")
    table.sql(f"ALTER TABLE {table.plain} DELETE WHERE id % 7 = 3", mutations_sync="1")
    compare()
    table.table_keys = {"keep_snapshots": "0s"}
    table.path = write_config(table.config(), table.folder)
    table.run("maintain")
    compare()
    assert len(list(table.iceberg().scan().plan_files())) == 2


def test_the_manuals_examples_read_the_lake(store, tiering, monkeypatch, capsys):
    catalog = {"type": "rest", "uri": store.catalog_url, "warehouse": "s3://warehouse/"}
    table = tiering(
        columns="event_date Date, user_id UInt64, url String",
        engine="MergeTree ORDER BY event_date",
        key="event_date",
        cluster="",
        catalog={**catalog, **store.properties},
    ).fill()
    table.move("2025-01-10")
    table.move("2025-03-01")
    table.run("maintain")
    page = (ROOT / "docs/lake.md").read_text()
    for shown, real in {
        "http://catalog:8181": store.catalog_url,
        "s3:9000": f"127.0.0.1:{store.ports['s3.port']}",
        "lake.events": f"lake.{table.stem}",
        "'S3_KEY'": repr(KEY),
        "'S3_SECRET'": repr(SECRET),
    }.items():
        page = page.replace(shown, real)
    monkeypatch.setenv("S3_KEY", KEY)
    monkeypatch.setenv("S3_SECRET", SECRET)
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert capsys.readouterr().out.split() == ["310", "310"]
    [statements] = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    assert duck("httpfs").execute(statements).fetchall() == [(310,)]


def test_a_named_collection_keeps_the_keys_out_of_the_tables(store, tmp_path):
    [node] = shards(tmp_path, 1, users=KEEPER)
    node.extra_config = (
        f"<named_collections><lake><access_key_id>{KEY}</access_key_id>"
        f"<secret_access_key>{SECRET}</secret_access_key></lake></named_collections>"
    )
    node.users = KEEPER.replace(
        "</keeper>", "<named_collection_control>1</named_collection_control></keeper>"
    )
    catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/c.db", "warehouse": "s3://plain/named"}
    catalog |= {**store.properties, "clickhouse.named-collection": "lake"}
    with running([node]):
        node.sql("CREATE DATABASE db")
        table = Tiering([node], "named", cluster="", catalog=catalog).create().fill()
        table.move("2025-03-01")
        table.trim()
        table.assert_right()
    stored = "".join(path.read_text() for path in node.folder.glob("data/store/*/*/*.sql"))
    assert "IcebergS3" in stored
    assert SECRET not in stored


def test_a_paused_mover_is_refused_by_the_catalog(table):
    table.move("2025-02-01")
    table.insert("('2025-01-05', 41, 'late')")
    sleeper = Mortal(table, "move", "hot_from", "2025-02-01", at="_fenced", sign=signal.SIGSTOP)
    wait_until(lambda: sleeper.signalled, "the pause")
    table.sql("KILL QUERY WHERE query_id LIKE 'hybridproxy-%' SYNC")
    table.move("2025-02-01")
    assert sleeper.resume() == 1
    assert "Another mover has taken over" in sleeper.output
    table.assert_right()


def test_a_store_that_stops_in_mid_move(table, store):
    table.move("2025-02-01")
    with table.busy(errors_allowed=True):
        mover = Mortal(table, "move", "hot_from", "2025-04-01", at="_flush", sign=signal.SIGSTOP)
        wait_until(lambda: mover.signalled, "the pause")
        store.stop()
        try:
            assert mover.resume() == 1
        finally:
            store.start()
        assert "Nothing is lost" in mover.output
        assert SECRET not in mover.output
        table.move("2025-04-01")
    table.assert_right()
    assert_no_strays(table, store)
