"""Each client does the same work on the proxy and on the oracle, and gets the same."""

import json
import shutil

import pytest

from tests.clients.environments import HERE, call, node_client, python_client
from tests.support import stack
from tests.support.programs import browser, program
from tests.support.proxy import NATIVE, proxy

pytestmark = pytest.mark.heavy
SCRIPTS = HERE / "scripts"


def contents(endpoint, table):
    return endpoint.sql(f"SELECT * FROM {table} ORDER BY ALL FORMAT TSVWithNamesAndTypes")


@pytest.fixture(scope="module", params=["renamed", "in place"])
def both(request, tmp_path_factory):
    """Servers and a proxy, for a table under a new name and for one that is tiered in place."""
    folder, users = tmp_path_factory.mktemp("clients"), stack.account("modeller", "ALL ON *.*")
    with stack.tiered(folder, 30_000, users=users) as tiered:
        config = stack.in_place(tiered) if request.param == "in place" else tiered.config()
        with proxy(config | NATIVE, folder) as hybrid:
            yield tiered, hybrid


def test_ibis(tiered, hybrid, pushed_down):
    command = python_client("ibis") / "python", SCRIPTS / "use_ibis.py"
    actual, expected = (call(*command, str(end.port)) for end in (hybrid, tiered.oracle))
    assert actual == expected and f"\n{tiered.rows}\n" in actual
    assert pushed_down()


def test_node_client(tiered, hybrid, pushed_down):
    command, modules = (program("node"), SCRIPTS / "use_node.js"), node_client()
    actual, expected = (call(*command, e.url, NODE_PATH=modules) for e in (hybrid, tiered.oracle))
    assert actual == expected and actual.endswith("47 UNKNOWN_IDENTIFIER\n")
    assert pushed_down()


def test_superset(both, tmp_path):
    tiered, hybrid = both
    (tmp_path / "settings.py").write_text("SECRET_KEY = 'test' * 10\nWTF_CSRF_ENABLED = False\n")
    output = call(
        *(python_client("superset") / "python", SCRIPTS / "use_superset.py"),
        *(str(hybrid.port), str(tiered.oracle.port)),
        SUPERSET_HOME=tmp_path,
        SUPERSET_CONFIG_PATH=tmp_path / "settings.py",
    )
    actual, expected = map(json.loads, output.splitlines()[-2:])
    assert actual == expected and all(actual.values())
    assert hybrid.metric("hybridproxy_queries_total", plan="pushdown") >= 2


def test_asynch(both):
    tiered, hybrid = both
    command = python_client("asynch") / "python", SCRIPTS / "use_asynch.py"
    actual, expected = (call(*command, str(end.tcp_port)) for end in (hybrid, tiered.oracle))
    assert actual == expected and f"[({tiered.rows},)]" in actual and actual.endswith("\n47\n")


def test_clickhouse_go_inside_dbmate(both, tmp_path):
    tiered, hybrid = both
    select = "SELECT country, count() AS n FROM events GROUP BY country"
    up = f"CREATE TABLE migrated ORDER BY country AS {select}"
    (tmp_path / "1_report.sql").write_text(f"-- migrate:up\n{up}\n-- migrate:down\nSELECT 1\n")
    dbmate = node_client("dbmate") / ".bin/dbmate", "--no-dump-schema", "-d", tmp_path
    for endpoint in (hybrid, tiered.oracle):
        url = f"clickhouse://default@127.0.0.1:{endpoint.tcp_port}/db"
        call(*dbmate, "--url", url, "migrate")
        assert "Applied: 1" in call(*dbmate, "--url", f"{url}?compress=lz4", "status")
    assert contents(hybrid, "db.migrated") == contents(tiered.oracle, "db.migrated")
    assert hybrid.sql("SELECT sum(n) FROM db.migrated") == f"{tiered.rows}\n"


@pytest.mark.parametrize("driver", ["http", "native"])
def test_dbt(both, tmp_path, driver):
    tiered, hybrid = both
    for endpoint in (hybrid, tiered.oracle):
        project = shutil.copytree(HERE / "dbt", tmp_path / str(endpoint.port))
        port = endpoint.tcp_port if driver == "native" else endpoint.port
        options = {"cwd": project, "CLICKHOUSE_DRIVER": driver, "CLICKHOUSE_PORT": port}
        for _ in range(2):  # the second build is incremental, and reads across the watermark
            call(python_client("dbt") / "dbt", "build", **options)
    for model in ("by_country", "old_days", "daily"):
        table = f"dbt_{driver}.{model}"
        assert contents(hybrid, table) == contents(tiered.oracle, table)
    assert hybrid.sql(f"SELECT sum(n) FROM dbt_{driver}.daily") == f"{tiered.rows}\n"
    assert "FROM db.events\n" in hybrid.sql(f"SHOW CREATE dbt_{driver}.old_days FORMAT TSVRaw")


def test_sqlmesh(both, tmp_path):
    (tiered, hybrid), sqlmesh = both, python_client("sqlmesh") / "sqlmesh"
    for endpoint in (hybrid, tiered.oracle):
        project = shutil.copytree(HERE / "sqlmesh", tmp_path / str(endpoint.port))
        options = {"cwd": project, "SQLMESH_HOME": tmp_path / "home"}
        options |= {"CLICKHOUSE_PORT": endpoint.port, "CLICKHOUSE_PASSWORD": "modeller"}
        plan = "plan", "--auto-apply", "--no-prompts", "--execution-time", "2025-06-28"
        call(sqlmesh, *plan, **options)
        assert endpoint.sql("SELECT max(event_date) FROM mesh.regions") == "2025-06-27\n"
        call(sqlmesh, "run", "--end", "2025-07-10", **options)

    assert contents(hybrid, "mesh.regions") == contents(tiered.oracle, "mesh.regions")
    summary = "SELECT max(event_date), countIf(region IS NULL) > 0 FROM mesh.regions"
    assert hybrid.sql(summary) == "2025-07-10\t1\n"
    hybrid.sql("SYSTEM FLUSH LOGS")
    alters = hybrid.sql("SELECT query FROM system.query_log WHERE query_kind = 'Alter'")
    assert "REPLACE PARTITION" in alters


def test_the_play_page(tiered, hybrid, pushed_down):
    def cells(page, endpoint):
        page.goto(f"{endpoint.url}/play")
        page.fill("#query", "SELECT country, count() FROM db.events GROUP BY 1 ORDER BY 1")
        page.click("#run")
        page.locator("td", has_text="US").wait_for()
        return page.locator("td").all_inner_texts()

    with browser() as chromium:
        actual, expected = (cells(chromium.new_page(), end) for end in (hybrid, tiered.oracle))
    assert actual == expected and "DE" in actual
    assert pushed_down()
