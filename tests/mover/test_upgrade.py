"""What a release stored still opens, and what it offered is still there, under the same names."""

import asyncio
import json
import re
import subprocess
import sys

import pytest

from hybridproxy.clickhouse.lock import BusyError
from hybridproxy.config.load import load
from hybridproxy.embedded.node import wait_until
from hybridproxy.tables.deployment import Deployment
from tests.support import releases
from tests.support.proxy import proxy, run

ANSWER = "SELECT count(), sum(cityHash64(*)) FROM {} WHERE note != 'waiting'"


@pytest.fixture(scope="module", params=releases.RELEASES, ids=lambda commit: commit[:7])
def release(request):
    """The environment in which the commands are that release's."""
    return {"PYTHONPATH": str(releases.install(request.param))}


def command(table, env, *words):
    done = run(*words, "--config", table.path, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def keys(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}/{key}"
            yield from keys(item, f"{path}/{key}")
    elif isinstance(value, list):
        for item in value:
            yield from keys(item, path)


def offered(table, served, env):
    """The names of the headers, the metrics, their labels, and the keys of `status --json`."""
    wait_until(lambda: served.metric("hybridproxy_segment_stored_rows"), "the sizes")
    headers = served.request(f"SELECT note, count() FROM {table.name} GROUP BY note").headers
    metrics = served.admin.request(path="/metrics").text
    return {
        *(name.lower() for name in headers if name.lower().startswith("x-hybrid")),
        *re.findall(r"^# TYPE (hybridproxy\w+ \w+)", metrics, re.MULTILINE),
        *re.findall(r"^hybridproxy\w+\{(\w+)=", metrics, re.MULTILINE),
        *keys(json.loads(command(table, env, "status", "--json"))),
    }


def test_work_that_a_release_left_half_done_carries_on_beside_its_proxy(tiering, release):
    table = tiering(keys={"trim_grace": "2s"}).fill()
    command(table, release, "move", table.name, "hot_from", "2025-02-01")
    command(table, release, "trim", table.name)
    table.insert("('2025-01-05', 45, '45'), ('2025-01-06', 7001, 'carried')")
    command(table, release, "move", table.name, "hot_from", "2025-03-15")
    table.insert("('2025-01-05', 46, 'waiting'), ('2025-02-05', 7002, 'waiting')")
    table.start = "2025-03-15"
    expected = table.sql(ANSWER.format(table.plain))

    with proxy(table.config(), table.folder, env=release) as old:
        before = offered(table, old, release)
        with proxy(table.config(), table.folder) as new:
            assert new.sql(ANSWER.format(table.name)) == expected
            assert before - offered(table, new, {}) == set()
        table.move("2025-04-01")
        table.trim()
        assert old.sql(ANSWER.format(table.name)) == expected
    table.assert_right()
    assert table.hot_partitions() == [["202504"], ["202504"]]


def test_a_releases_mover_and_ours_contend_for_one_lock(table, release):
    hold = (
        "import asyncio, pathlib, sys\n"
        "from hybridproxy.config.load import load\n"
        "from hybridproxy.tables.publisher import Publisher\n"
        "async def hold(config):\n"
        "    [name], publisher = config.hybrid_tables, Publisher(config)\n"
        "    async with publisher.lock(name, 'mover'), publisher.lock(name, 'watermarks'):\n"
        "        async with publisher.lock(name, 'objects'):\n"
        "            print('held', flush=True)\n"
        "            await asyncio.sleep(60)\n"
        "asyncio.run(hold(load(pathlib.Path(sys.argv[1]))))"
    )
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", hold, table.path], env=release, stdout=subprocess.PIPE
    )
    table.children.append(child)
    assert child.stdout.readline() == b"held\n"
    for purpose in ("mover", "watermarks", "objects"):
        assert asyncio.run(is_busy(table, purpose))


async def is_busy(table, purpose):

    config = load(table.path)
    async with Deployment(config) as deployment:
        try:
            async with deployment.lock(config.find_table(table.name), purpose, wait=0):
                return False
        except BusyError:
            return True


def test_every_key_of_a_releases_file_is_still_a_key(release):
    def schema(env):
        module = [sys.executable, "-P", "-m", "hybridproxy.config.json_schema"]
        found = keys(json.loads(subprocess.check_output(module, env=env)))
        return {key.rpartition("/properties/")[2] for key in found if "/properties/" in key}

    assert {key for key in schema(release) - schema(None) if "/" not in key} == set()
