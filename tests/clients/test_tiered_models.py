"""dbt, SQLMesh and dbmate keep up tables of their own that are tiered in place.

Each tool does the same on a second server, where nothing is tiered.
"""

import contextlib
import json
import shutil

import pytest

from hybridproxy.embedded.node import EmbeddedNode, running
from tests.clients.environments import HERE, attempt, call, node_client, python_client
from tests.clients.test_heavy_clients import contents
from tests.mover.tiering import KEEPER, Tiering
from tests.support.proxy import NATIVE, proxy
from tests.support.stack import account

pytestmark = pytest.mark.heavy
WATERMARK = "2025-03-01"
DBT_MODELS = [
    *("append", "legacy", "delete_insert", "insert_overwrite", "microbatch"),
    *("new_columns", "full_refresh", "rebuilt"),
]


@contextlib.contextmanager
def twins(folder):
    users = KEEPER + account("modeller", "ALL ON *.*")
    nodes = [EmbeddedNode(folder=folder / name, users=users) for name in ("ours", "twin")]
    with running(nodes):
        yield nodes


@contextlib.contextmanager
def tiered_in_place(node, names):
    """Move January and February of each table out, and serve them all."""
    catalog, tables = None, {}
    for number, name in enumerate(names):
        table = Tiering([node], f"model{number}", cluster="", catalog=catalog)
        table.name = table.hot = name
        catalog = table.with_files().catalog
        table.move(WATERMARK)
        table.trim()
        assert node.sql(f"SELECT min(day) FROM {name}") == f"{WATERMARK}\n"
        tables |= table.config()["tables"]
    with proxy(table.config() | {"tables": tables} | NATIVE, node.folder) as hybrid:
        yield hybrid


def test_clickhouse_go_reads_and_writes_cold_rows(tmp_path):
    """It is dbmate's driver, and dbmate keeps the migrations that it has applied in a table."""
    for number in range(1, 7):
        up = f"INSERT INTO applied SELECT {number}"
        (tmp_path / f"{number}_m.sql").write_text(f"-- migrate:up\n{up}\n-- migrate:down\nSELECT 1")
    dbmate = node_client("dbmate") / ".bin/dbmate", "--no-dump-schema", "-d", tmp_path
    with twins(tmp_path) as (node, twin):
        for each in (node, twin):
            each.sql("CREATE DATABASE db")
            each.sql("CREATE TABLE db.applied (n UInt8) ORDER BY n")
            each.sql(
                "CREATE TABLE db.schema_migrations (version String, applied UInt8 DEFAULT 1, "
                "day Date DEFAULT addMonths(toDate('2024-12-01'), toUInt8(version))) "
                "ENGINE = ReplacingMergeTree PARTITION BY toYYYYMM(day) ORDER BY (day, version)"
            )
            each.sql("INSERT INTO db.schema_migrations (version) VALUES ('1'), ('3'), ('4')")
        with tiered_in_place(node, ["db.schema_migrations"]) as hybrid:
            for endpoint in (hybrid, twin):
                url = f"clickhouse://default@127.0.0.1:{endpoint.tcp_port}/db"
                call(*dbmate, "--url", f"{url}?compress=lz4", "migrate")
                assert endpoint.sql("SELECT n FROM db.applied ORDER BY n") == "2\n5\n6\n"
                assert "Applied: 6" in call(*dbmate, "--url", url, "status")
            assert contents(hybrid, "db.schema_migrations") == contents(
                twin, "db.schema_migrations"
            )


def run_dbt(project, endpoint, driver, number):
    """Gives dbt's report on each model. One that fails does not stop the others."""
    port = endpoint.tcp_port if driver == "native" else endpoint.port
    results = project / "target/run_results.json"
    results.unlink(missing_ok=True)
    start = "2025-02-01" if number else "2025-01-01"
    done = attempt(
        *(python_client("dbt") / "dbt", "run", "--profiles-dir", HERE / "dbt"),
        *("--event-time-start", start, "--event-time-end", "2025-05-01"),
        cwd=project,
        CLICKHOUSE_DRIVER=driver,
        CLICKHOUSE_PORT=port,
        ROUND=number,
    )
    assert results.exists(), done.stdout
    reports = json.loads(results.read_text())["results"]
    return {each["unique_id"].rpartition(".")[2]: each for each in reports}


def assert_built(reports):
    for report in reports:
        assert report["status"] == "success", f"{report['unique_id']}: {report['message']}"


@pytest.fixture(scope="module", params=["http", "native"])
def dbt_rounds(request, tmp_path_factory):
    """By model: its report and its rows after each round, first on the proxy, then on the twin."""
    driver, folder = request.param, tmp_path_factory.mktemp("dbt")
    project = shutil.copytree(HERE / "dbt_tiered", folder / "project")
    tables = {model: f"dbt_{driver}.{model}" for model in DBT_MODELS}
    found = {model: [] for model in DBT_MODELS}
    with twins(folder) as (node, twin):
        for endpoint in (node, twin):
            assert_built(run_dbt(project, endpoint, driver, 0).values())
        with tiered_in_place(node, tables.values()) as hybrid:
            for number in (1, 2):
                ours, theirs = (run_dbt(project, end, driver, number) for end in (hybrid, twin))
                assert_built(theirs.values())
                for model, table in tables.items():
                    found[model].append(
                        (ours[model], rows_or_error(hybrid, table), contents(twin, table))
                    )
    return found


def rows_or_error(endpoint, table):
    return endpoint.request(f"SELECT * FROM {table} ORDER BY ALL FORMAT TSVWithNamesAndTypes").text


@pytest.mark.parametrize("model", DBT_MODELS)
def test_dbt(dbt_rounds, model):
    for report, actual, expected in dbt_rounds[model]:
        assert_built([report])
        assert actual == expected
    first, second = (expected for *_, expected in dbt_rounds[model])
    assert first != second and "2025-02-" in second


def feed(node, where, amount):
    node.sql(
        "CREATE OR REPLACE TABLE db.feed ORDER BY id AS "
        f"SELECT toDate('2025-01-01') + number % 120 AS day, number AS id, {amount} AS amount "
        f"FROM numbers(1200) WHERE {where}"
    )


def plan(folder, name, endpoint, *options):
    """`name` tells the two servers apart, since SQLMesh keeps a state for each."""
    call(
        *(python_client("sqlmesh") / "sqlmesh", "plan", "--auto-apply", "--no-prompts"),
        *("--execution-time", "2025-05-01", *options),
        cwd=folder / name,
        SQLMESH_HOME=folder / "home",
        CLICKHOUSE_PORT=endpoint.port,
        CLICKHOUSE_PASSWORD="modeller",
    )


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    """The folder of the two projects, the proxy and the twin. The source has changed since."""
    folder = tmp_path_factory.mktemp("sqlmesh")
    with twins(folder / "servers") as nodes:
        for node in nodes:
            project = shutil.copytree(HERE / "sqlmesh_tiered", folder / node.folder.name)
            shutil.copy(HERE / "sqlmesh/config.yaml", project)
            node.sql("CREATE DATABASE db")
            feed(node, "1", "id")
            plan(folder, project.name, node)
            # February has no row left, so its partition is dropped, and the others are swapped.
            feed(node, "toMonth(day) != 2 AND id % 7 != 0", "id + 1")
        node, twin = nodes
        stored = node.sql("SHOW TABLES FROM sqlmesh__mesh").split()
        with tiered_in_place(node, [f"sqlmesh__mesh.{name}" for name in stored]) as hybrid:
            yield folder, hybrid, twin


@pytest.mark.parametrize("model", ["by_time", "by_partition", "by_key", "whole"])
def test_sqlmesh_restates_a_range_across_the_watermark(mesh, model):
    (folder, hybrid, twin), name = mesh, f"mesh.{model}"
    before = contents(twin, name)
    assert contents(hybrid, name) == before
    restate = "--restate-model", name, "--start", "2025-01-20", "--end", "2025-03-10"
    plan(folder, "twin", twin, *restate)
    plan(folder, "ours", hybrid, *restate)
    assert contents(hybrid, name) == contents(twin, name) != before
