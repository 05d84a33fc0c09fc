"""S3, with a SQL catalog and with a REST catalog."""

import signal

import pytest
from pyarrow.fs import FileSelector

from hybridproxy.embedded.node import wait_until
from tests.mover.mortal import Mortal
from tests.mover.store import SECRET, Store
from tests.support.proxy import proxy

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
