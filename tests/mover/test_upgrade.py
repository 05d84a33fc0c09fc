"""What each release stored opens whole: the file, the definition, the ledger and the lake."""

import pytest

from hybridproxy.embedded.node import wait_until
from tests.support import releases
from tests.support.proxy import proxy, run, write_config
from tests.tables.published import is_collected, objects, published

pytestmark = pytest.mark.slow

ANSWER = "SELECT count(), sum(cityHash64(*)) FROM {}"


@pytest.fixture(scope="module", params=releases.RELEASES, ids=lambda commit: commit[:7])
def release(request):
    """The environment in which the commands are that release's."""
    return {"PYTHONPATH": str(releases.install(request.param))}


def command(table, env, verb, *words):
    done = run(verb, table.name, *words, "--config", table.path, env=env)
    assert done.returncode == 0, done.stdout + done.stderr


def test_work_that_a_release_left_half_done_carries_on(tiering, release):
    table = tiering(keys={"trim_grace": "2s"}).fill()
    command(table, release, "move", "hot_from", "2025-02-01")
    command(table, release, "trim")
    table.insert("('2025-01-05', 45, '45'), ('2025-01-06', 7001, 'carried')")
    command(table, release, "move", "hot_from", "2025-03-15")
    table.insert("('2025-01-05', 46, 'waiting'), ('2025-02-05', 7002, 'waiting')")
    table.start = "2025-03-15"
    expected = table.sql(ANSWER.format(table.plain))

    assert run("check", "--config", table.path).returncode == 0
    with proxy(table.config(), table.folder, env=release) as old:
        table.move("2025-04-01")
        table.trim()
        reply = old.request(ANSWER.format(table.name))
        assert reply.status != 200 or reply.text == expected
    assert table.hot_partitions() == [["202504"], ["202504"]]
    with proxy(table.config(), table.folder) as new:
        assert new.sql(ANSWER.format(table.name)) == expected
    table.run("delete", "--where", "id % 7 = 0")
    table.sql(f"DELETE FROM {table.plain} WHERE id % 7 = 0")
    table.run("maintain")
    table.assert_right()
    wait_until(lambda: is_collected(table), "the release's objects to go")
    assert table.sql(ANSWER.format(f"{table.name}__cold")) == table.sql(
        ANSWER.format(f"{table.plain} WHERE day < '2025-04-01'")
    )


def test_an_old_proxy_of_a_table_in_place_never_answers_from_hot_rows_alone(tiering):
    release = {"PYTHONPATH": str(releases.install("c01df16"))}
    table = tiering(cluster="", in_place=True, keys={"trim_grace": "2s"}).fill()
    command(table, release, "move", "hot_from", "2025-02-01")
    command(table, release, "trim", "--force")
    table.start = "2025-02-01"
    expected = table.sql(ANSWER.format(table.plain))
    with proxy(table.config(), table.folder, env=release) as old:
        table.move("2025-04-01")
        table.trim()
        reply = old.request(ANSWER.format(table.name))
        assert reply.status != 200 or reply.text == expected
    table.assert_right()


def test_a_table_with_a_ttl_is_still_served_and_its_lake_loses_no_row(tiering, release):
    table = tiering(cluster="", start="2001-01-01")
    table.fill("SELECT today() - number, number, '' FROM numbers(400)")
    table.start = table.sql("SELECT toStartOfMonth(today() - 40)").strip()
    command(table, release, "move", "hot_from", table.start)
    command(table, release, "trim")
    ttl = f"ALTER TABLE {table.local} MODIFY TTL day + INTERVAL 200 DAY"
    table.sql(ttl, materialize_ttl_after_modify="0")
    table.table_keys = {"keep_hot": "30 days"}
    table.path = write_config(table.config(), table.folder)
    files = table.data_files()
    with proxy(table.config(), table.folder) as hybrid:
        wait_until(lambda: "keep_total: 200 days" in hybrid.log.read_text(), "the refusal")
        assert hybrid.sql(ANSWER.format(table.name)) == table.sql(ANSWER.format(table.plain))
    assert table.data_files() == files


def test_a_releases_rollup_is_taken_over_and_collected_when_it_is_outdated(tiering):
    release = {"PYTHONPATH": str(releases.install("c01df16"))}
    columns = "day Date, id UInt64, note String, PROJECTION days (SELECT day, sum(id) GROUP BY day)"
    table = tiering(cluster="", columns=columns).fill()
    command(table, release, "move", "hot_from", "2025-02-01")
    [rollup] = [name for name in objects(table) if "__rollup__" in name]
    table.publish()
    assert [each.table.name for each in published(table).segments[1].derived_tables] == [rollup]
    table.run("delete", "--where", "id % 7 = 0", "--erase")
    assert rollup not in objects(table)
    assert len(published(table).segments[1].derived_tables) == 1
