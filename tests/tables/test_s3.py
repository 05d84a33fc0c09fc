"""Lakes on a real S3 server: secrets, commits, the Cluster functions, and an outage."""

import contextlib
import re

import pytest
from pyarrow.fs import FileSelector
from pyiceberg.catalog import load_catalog

from hybridproxy.embedded.node import wait_until
from tests.mover.store import KEY, SECRET, Store
from tests.support import stack
from tests.support.proxy import proxy, run
from tests.support.query_log import flush_log
from tests.tables.lab import WHOLE

pytestmark = pytest.mark.heavy

ADMIN = stack.account("admin", "ALL ON *.*", "NAMED COLLECTION ADMIN ON *")


@pytest.fixture(scope="module")
def berlin(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        folder = tmp_path_factory.mktemp("s3")
        with stack.servers(folder, timezone="Europe/Berlin", users=ADMIN) as started:
            yield started


@pytest.fixture(scope="module")
def store(berlin):
    store = Store(berlin.folder / "store")
    try:
        store.start()
        store.files().create_dir("lake")
        yield store
    finally:
        store.stop()


def on_s3(lab, store):
    properties = {**lab.stack.catalog, **store.properties, "warehouse": "s3://lake/warehouse"}
    lab.table("hot")
    table = lab.lake(lab.days("day < '2025-07-01'"), load_catalog("lake", **properties))
    return table, lab.config(None) | {"catalogs": {"lake": properties}}


def assert_no_secret(lab, *texts):
    for node in lab.stack.shards:
        flush_log(node)
        texts += (
            node.sql("SELECT * FROM system.tables"),
            node.sql("SELECT * FROM system.query_log"),
        )
    assert "[HIDDEN]" in "".join(texts)
    assert SECRET not in "".join(texts)


def test_commits_are_followed_and_no_secret_shows(lab, store):
    table, config = on_s3(lab, store)
    served = lab.serve(config)
    with lab.readers():
        table.append(lab.days("toMonth(day) = 7"))
        served.edit(w="2025-08-01")
        served.publishes(w="2025-08-01")
    table.append(lab.days("id = 0"))
    served.until(lambda: lab.sql("SELECT count() FROM t") == "3651\n")
    checked, status = (run(command, "--config", served.path) for command in ("check", "status"))
    assert (checked.returncode, status.returncode) == (0, 0), checked.stderr + status.stderr
    assert_no_secret(lab, checked.stdout, checked.stderr, status.stdout, repr(served.status))


def test_check_leads_to_a_named_collection_which_keeps_the_secret_out_of_the_database(lab, store):
    _, config = on_s3(lab, store)
    login = {"user": "admin", "password": "admin"}
    config["upstream"] |= login
    served = lab.serve(config)

    def definitions():
        [path] = lab.sql(
            "SELECT metadata_path FROM system.databases WHERE name = database()"
        ).split()
        folder = lab.stack.initiator.folder / "data" / path
        while True:
            # CREATE OR REPLACE goes through a temporary table, whose file may be listed and gone.
            with contextlib.suppress(FileNotFoundError):
                return "".join(file.read_text() for file in folder.glob("*.sql"))

    assert SECRET in definitions()
    advice = run("check", "--config", served.path).stderr
    create = re.search("CREATE NAMED COLLECTION.*;", advice)[0]
    lab.sql(create.replace("...", KEY, 1).replace("...", SECRET, 1), **login)
    key, collection = re.search(r"add `(.+): (.+)`", advice).groups()
    served.config["catalogs"]["lake"][key] = collection
    served.save()
    served.until(lambda: SECRET not in definitions())
    assert lab.total() == WHOLE
    checked = run("check", "--config", served.path)
    assert (checked.returncode, checked.stderr) == (0, "")


def test_check_fails_where_clickhouse_cannot_reach_the_store(lab, store):
    lab.table("hot")
    properties = {**lab.stack.catalog, **store.properties, "warehouse": "s3://lake/unused"}
    config = lab.config(None, "2025-01-01") | {"catalogs": {"lake": properties}}
    assert run("check", "--config", lab.file(config)).returncode == 0
    properties["clickhouse.endpoint"] = f"{properties['s3.endpoint']}/elsewhere"
    checked = run("check", "--config", lab.file(config))
    assert (checked.returncode, "cannot read a file" in checked.stderr) == (1, True)
    assert SECRET not in checked.stderr
    left = store.files().get_file_info(FileSelector("lake/unused", allow_not_found=True))
    assert [file for file in left if file.is_file] == []


@pytest.mark.parametrize(
    ("source", "shared"),
    [
        ("icebergS3('{url}', '{key}', '{secret}')", False),
        ("icebergS3Cluster('main', '{url}', '{key}', '{secret}')", True),
        ("s3('{url}/data/*.parquet', '{key}', '{secret}', 'Parquet')", False),
        (
            "s3Cluster(main, '{url}/data/*', '{key}', '{secret}', "
            "'Parquet', 'day Date32, id Int64')",
            True,
        ),
    ],
)
def test_table_functions(lab, store, source, shared):
    table, _ = on_s3(lab, store)
    url = table.location().replace("s3:/", store.properties["s3.endpoint"])
    config = lab.config(source.format(url=url, key=KEY, secret=SECRET))
    checked = run("check", "--config", lab.file(config))
    assert (checked.returncode, "holds a secret" in checked.stderr) == (0, True)
    lab.publish(config)
    assert lab.total() == WHOLE
    assert ("ReadFromCluster" in lab.sql("EXPLAIN SELECT sum(id) FROM t")) is shared
    assert_no_secret(lab)


def test_hot_queries_answer_while_the_store_is_down(lab, store):
    _, config = on_s3(lab, store)
    config["trim_grace"] = "10s"
    hot = f"SELECT count() FROM {lab.name} WHERE day >= '2025-07-01'"
    everything = f"SELECT count(), sum(id) FROM {lab.name}"
    with proxy(config, lab.folder) as before:
        store.stop()
        with proxy(config, lab.folder) as after:
            for hybrid in (before, after):
                reply = hybrid.request(hot)
                assert (reply.text, reply.headers["x-hybrid-plan"]) == ("1840\n", "single")
            assert "S3_ERROR" in after.request(everything).text
            store.start()
            wait_until(lambda: after.request(everything).text == WHOLE, "the store")
            assert SECRET not in before.log.read_text() + after.log.read_text()
