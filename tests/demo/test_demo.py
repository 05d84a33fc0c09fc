"""The newcomer's first ten minutes."""

import html
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from hybridproxy.embedded.node import free_port, wait_until
from tests.support import native
from tests.support.demo import demo, edit_watermark, segments_on
from tests.support.proxy import COMMAND, run

FINGERPRINT = (
    "SELECT count(), countIf(user_id >= 0x8000000000000000) > 0, sum(user_id) FROM db.events"
)


def ports():
    return ["--port", str(free_port()), "--admin-port", str(free_port())]


def stops_everything(process, number):
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    process.wait(60)

    def alive(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    # A demo that was killed cannot wait for its children. They leave by themselves.
    patience = 60 if number == signal.SIGKILL else 0
    wait_until(lambda: not any(map(alive, children)), "the children to stop", patience)
    return len(children)


@pytest.mark.slow
def test_all_that_it_prints_works_and_its_data_is_kept(tmp_path):
    options = ("--data-dir", "my data")
    with demo(tmp_path, *options) as first:
        printed = first.log.read_text()
        assert first.url in printed and first.admin.url in printed
        answer = first.sql(FINGERPRINT)
        assert answer.split()[:2] == ["1000000", "1"]
        with native.driver(first) as client:
            assert client.execute("SELECT count() FROM db.events") == [(1_000_000,)]
        queries = re.findall(r'curl -i \S+ -d "(.+)"', printed)

        def plan(query):
            reply = first.request(query)
            assert reply.status == 200, reply.text
            return reply.headers["x-hybrid-plan"]

        assert [plan(query) for query in queries[:-1]] == ["pushdown", "single"]
        # The latest rows skip the lake by its snapshot, which is read after the proxy is ready.
        wait_until(lambda: plan(queries[-1]) == "single", "the snapshot", 30)
        assert segments_on(first, "2025-06-30") == "cold"

        insert, select = re.findall(r'curl http\S+ -d "(.+)"', printed)
        first.sql(insert)
        assert first.sql(select) == "2025-02-03\t/late\n"
        first.sql(
            "INSERT INTO db.events (event_date, user_id) SELECT '2025-12-01', number "
            "FROM numbers(100)"
        )
        wait_until(lambda: first.sql(FINGERPRINT).startswith("1000101"), "both shards' rows", 20)
        answer = first.sql(FINGERPRINT)

        edit_watermark(first, "2025-06-15")
        wait_until(lambda: segments_on(first, "2025-06-30") == "hot", "the edit")
        edit_watermark(first, "2025-09-01")
        wait_until(lambda: "cannot move to 2025-09-01" in first.log.read_text(), "the hold")

        _, trial, trim = re.findall(
            r"^  (.+ (?:move|trial|trim) db.events .+)$", printed, re.MULTILINE
        )
        [move] = re.findall(r'"command"><code>(.+?)</code>', first.admin.request().text)
        move = html.unescape(move)
        said = subprocess.check_output(f"{move} && {trial} && {trim}", shell=True, text=True)
        assert "uniq(user_id), max(user_id)" in said and "Moved rows: all " in said
        assert segments_on(first, "2025-08-31") == "cold"
        oldest = "SELECT min(min_date) FROM system.parts WHERE table = 'events_local' AND active"
        assert first.sql(oldest) == "2025-09-01\n"
        assert first.sql(FINGERPRINT) == answer

        rival = run("demo", *ports(), *options, cwd=tmp_path)
        assert rival.stderr == "Another demo is running in my data.\n"
        assert stops_everything(first.process, signal.SIGTERM) >= 3
        assert first.process.returncode == 0

    with demo(tmp_path, *options) as second:
        assert "Generating" not in second.log.read_text()
        assert second.sql(FINGERPRINT) == answer
        assert segments_on(second, "2025-08-31") == "cold"
        assert stops_everything(second.process, signal.SIGKILL) >= 3


def test_ctrl_c_in_mid_load_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, "demo", *ports()], **pipes) as process:
        assert "Starting two ClickHouse shards" in process.stdout.readline()
        assert stops_everything(process, signal.SIGINT) == 2
        assert "Traceback" not in process.stdout.read()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("option", ["--port", "--native-port", "--admin-port"])
def test_a_taken_port_is_named(option):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        result = run("demo", *ports(), option, port)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Port {port} cannot be used: address already in use.")
    assert option in result.stderr


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "hybrid.yaml").write_text("mine")
    result = run("demo", *ports(), "--data-dir", tmp_path)
    assert "holds other files" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_path_that_iceberg_would_cut_short_is_refused(tmp_path):
    result = run("demo", *ports(), "--data-dir", tmp_path / "try #2")
    assert "cannot use a path with #" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_promised_port_goes_to_no_other_process():
    port = free_port()
    rival = (
        "from hybridproxy.embedded import node\n"
        f"node._PORTS = [{port}] * 100\n"
        "print(node.free_port())"
    )
    done = subprocess.run([sys.executable, "-c", rival], capture_output=True, text=True)
    assert "Found no free port" in done.stderr
