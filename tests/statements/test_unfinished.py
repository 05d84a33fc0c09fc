"""A statement is applied exactly once through kills. One that fails can be given up, or undone."""

import contextlib
import os
import signal
import threading
from http.client import HTTPException
from urllib.request import urlopen

import psutil
import pytest
from clickhouse_driver import Client

from hybridproxy.embedded.node import wait_until
from hybridproxy.ledger.encoding import decode
from tests.statements.served import serving, tiered

pytestmark = pytest.mark.slow

UPDATE = "ALTER TABLE $T UPDATE v = v + 1 WHERE id % 2"


def stage_of(table):
    ledger = decode(table.iceberg().properties, table.stem)
    return next((each.stage for each in ledger.pending), "")


def has_had(table, statement):
    listed = f"SELECT count() FROM system.mutations WHERE table = '{table.stem}_local'"
    return table.sql(f"{listed} AND command LIKE '%{statement}%'") != "0\n"


@pytest.mark.parametrize("stage", ["sending", "altering", "settling"])
def test_a_proxy_that_is_killed_leaves_a_statement_whole_or_not_begun(make, stage):
    table = tiered(make())
    with serving(table) as served:
        asking = threading.Thread(target=ask_in_vain, args=[served])
        asking.start()
        while stage_of(table) != stage:
            assert asking.is_alive() or stage == "settling"
            if not asking.is_alive() and not stage_of(table):
                break
        for process in [*psutil.Process(served.proxy.pid).children(), served.proxy.process]:
            os.kill(process.pid, signal.SIGKILL)
        asking.join()
    if has_had(table, "v + 1"):
        table.sql(served.theirs(UPDATE), mutations_sync="2")
    with serving(table) as served:
        wait_until(lambda: not stage_of(table), "the statement to be finished", 90)
        served.until_right()
    served.assert_right_in_the_lake()


def ask_in_vain(served):
    with contextlib.suppress(OSError, HTTPException):
        served.ask(UPDATE)


def test_one_that_fails_on_a_cold_row_says_why_and_can_be_given_up(make):
    table = tiered(make())
    with serving(table) as served:
        reply = served.ask("ALTER TABLE $T UPDATE v = intDiv(v, id - 7) WHERE id < 100")
        assert "UNFINISHED" in reply.text
        assert "Division by zero" in reply.text
        assert "Division by zero" in table.run("statements")
        wait_until(lambda: served.proxy.metric("hybridproxy_failing_statements"), "it")
        assert "Division by zero" in served.proxy.admin.request(path="/").text
        assert "has not been finished" in table.move("2025-05-01", fails=True)
        assert "is given up" in table.run("statements", "--give-up")
        served.assert_right()
        served.run(UPDATE)
        served.assert_right()


def test_an_undo_brings_back_the_cold_rows_as_they_were(make):
    table = tiered(make())
    with serving(table) as served:
        assert served.ask("DELETE FROM $T WHERE id < 400").status == 200
        assert "is undone" in table.run("statements", "--undo")
        served.assert_right()
        assert "no recent statement" in table.run("statements", "--undo", fails=True)
        served.assert_right_in_the_lake()


def test_a_long_statement_sends_progress(make):
    with serving(tiered(make())) as served:
        url = f"{served.proxy.url}/?send_progress_in_http_headers=1&mutations_sync=2"
        with urlopen(url, served.ours(UPDATE).encode()) as reply:
            assert reply.read() == b""
            assert "total_rows_to_read" in reply.headers.get_all("X-ClickHouse-Progress")[0]
        served.table.sql(served.theirs(UPDATE), mutations_sync="2")
        with Client("127.0.0.1", served.proxy.tcp_port) as client:
            progress = client.execute_with_progress(served.ours("DELETE FROM $T WHERE id % 3 = 0"))
            assert list(progress)
        served.table.sql(served.theirs("DELETE FROM $T WHERE id % 3 = 0"))
        served.assert_right()
