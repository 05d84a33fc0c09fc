"""A real ClickHouse server in a process of its own. The only module that knows of chdb."""

from __future__ import annotations

import contextlib
import http.client
import importlib.util
import os
import random
import socket
import subprocess
import sys
import time
import urllib.parse
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hybridproxy.errors import HybridError

# The engine listens for as long as one query keeps running. It leaves when its parent does, which
# it learns from the end of its standard input. HTTP comes last, since an answer there means ready.
_SERVE = """
import contextlib, os, sys, threading
with contextlib.chdir(os.sep):  # importing it starts an engine, which must not find our config.xml
    from chdb import _chdb
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
_chdb.query(
    "SYSTEM START LISTEN TCP; SYSTEM START LISTEN HTTP;"
    "SELECT sleepEachRow(1) FROM system.numbers SETTINGS max_block_size = 1 FORMAT Null",
    "TabSeparated", path="data")
"""
_CONFIG = """<clickhouse>
  <listen_host>127.0.0.1</listen_host>
  <http_port>{node.port}</http_port>
  <tcp_port>{node.tcp_port}</tcp_port>
  <users_config>users.xml</users_config>
  <query_log>
    <table>query_log</table><flush_interval_milliseconds>60000</flush_interval_milliseconds>
  </query_log>
  <background_distributed_schedule_pool_size>1</background_distributed_schedule_pool_size>
  <background_merges_mutations_concurrency_ratio>16</background_merges_mutations_concurrency_ratio>
  <memory_worker_period_ms>1000</memory_worker_period_ms>
  {idle}
  <remote_servers>{clusters}</remote_servers>
  {node.extra_config}
</clickhouse>
"""
# By default each table asks three pools for work about once a second, for its first minute.
# Merges and mutations back off less, since that is also how long they wait for a busy pool.
_BACK_OFF = "background_{}_pool_task_sleep_seconds_when_no_work_multiplier"
_IDLE = "".join(
    f"<{_BACK_OFF.format(pool)}>{factor}</{_BACK_OFF.format(pool)}>"
    for pool, factor in (("processing", 1.3), ("move_processing", 9), ("streaming_processing", 9))
)
_USERS = """<clickhouse>
  <profiles>
    <default><implicit_select>0</implicit_select><mutations_sync>0</mutations_sync></default>
    <readonly><implicit_select>0</implicit_select><readonly>1</readonly></readonly>
  </profiles>
  <quotas><default/>{quotas}</quotas>
  <users>
    <default><password/><networks><ip>127.0.0.1</ip></networks></default>
    {users}
  </users>
</clickhouse>
"""
# Below the ports that a kernel gives to outgoing connections, any of which could take one of ours
# before its server listens.
_PORTS = range(12_000, 32_768)
_CLAIMS_KEPT = 128
_claims: deque[socket.socket] = deque()


def require_engine() -> None:
    if importlib.util.find_spec("chdb") is None:
        raise HybridError(
            "This needs a ClickHouse engine, which the core install leaves out.\n"
            "Install hybridproxy again with its `demo` extra: pip install '.[demo]' in a clone."
        )


def free_port() -> int:
    """A TCP port that nothing uses, and that no other process gets from this function meanwhile.

    The claim on it is the UDP port of the same number.
    """
    for port in random.SystemRandom().sample(_PORTS, 100):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > _CLAIMS_KEPT:
            _claims.popleft().close()
        return port
    raise HybridError(f"Found no free port from {min(_PORTS)} to {max(_PORTS)} on 127.0.0.1.")


def wait_until(holds: Callable[[], object], what: str, seconds: float = 90) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise HybridError(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.05)


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]  # names in lower case
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


@dataclass
class Endpoint:
    """A blocking client for anything on loopback that speaks ClickHouse's HTTP interface."""

    port: int = field(default_factory=free_port)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def request(
        self,
        body: str | bytes | None = None,
        params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        path: str = "/",
    ) -> Reply:
        target = f"{path}?{urllib.parse.urlencode(params)}" if params else path
        data = body.encode() if isinstance(body, str) else body
        connection = http.client.HTTPConnection("127.0.0.1", self.port, 600)
        with contextlib.closing(connection):
            connection.request("GET" if data is None else "POST", target, data, dict(headers or {}))
            reply = connection.getresponse()
            return Reply(reply.status, {k.lower(): v for k, v in reply.getheaders()}, reply.read())

    def sql(self, statement: str, **params: str) -> str:
        reply = self.request(statement, params)
        if reply.status != 200:
            raise HybridError(f"{statement[:200]}\n{reply.text[:2000]}")
        return reply.text

    def answers(self, path: str = "/?query=SELECT+1") -> bool:
        try:
            return self.request(path=path).status == 200
        except (OSError, http.client.HTTPException):
            return False


@dataclass(kw_only=True)
class EmbeddedNode(Endpoint):
    """It may read local files below `folder` only, and keeps its data there between starts."""

    folder: Path
    tcp_port: int = field(default_factory=free_port)
    # name -> shards -> the native ports of the replicas
    clusters: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    timezone: str = "UTC"
    users: str = ""  # XML: further children of <users>
    quotas: str = ""  # the same for <quotas>
    extra_config: str = ""  # XML: further children of <clickhouse>
    process: subprocess.Popen[bytes] | None = None

    @property
    def log(self) -> Path:
        return self.folder / "server.log"

    def launch(self) -> None:
        require_engine()
        self.folder.mkdir(parents=True, exist_ok=True)
        clusters = "".join(_cluster_xml(name, shards) for name, shards in self.clusters.items())
        config = _CONFIG.format(node=self, clusters=clusters, idle=_IDLE)
        (self.folder / "config.xml").write_text(config)
        self.write_users()
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _SERVE],
                cwd=self.folder,
                env={**os.environ, "TZ": self.timezone},  # the engine ignores <timezone>
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C goes to the parent, which stops things in order
            )

    def write_users(self) -> None:
        (self.folder / "users.xml").write_text(_USERS.format(users=self.users, quotas=self.quotas))

    def wait(self) -> None:
        process = self.process
        assert process
        wait_until(lambda: process.poll() is not None or self.answers(), "ClickHouse to start")
        if process.poll() is not None:
            log = self.log.read_text(errors="replace")
            raise HybridError(f"ClickHouse stopped while starting:\n{log[-2000:]}")

    def start(self) -> None:
        self.launch()
        self.wait()

    def stop(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            process.communicate()


def _cluster_xml(name: str, shards: Sequence[Sequence[int]]) -> str:
    def replicas(ports: Sequence[int]) -> str:
        return "".join(f"<replica><host>127.0.0.1</host><port>{p}</port></replica>" for p in ports)

    listed = "".join(f"<shard>{replicas(ports)}</shard>" for ports in shards)
    return f"<{name}>{listed}</{name}>"


def shards(
    folder: Path, count: int = 2, timezone: str = "UTC", users: str = ""
) -> list[EmbeddedNode]:
    """Nodes, not started yet, that form the cluster `main`."""
    nodes = [
        EmbeddedNode(folder=folder / f"shard{number}", timezone=timezone, users=users)
        for number in range(1, count + 1)
    ]
    for node in nodes:
        node.clusters = {"main": [[each.tcp_port] for each in nodes]}
    return nodes


@contextlib.contextmanager
def running(nodes: Sequence[EmbeddedNode]) -> Iterator[None]:
    """Start the nodes side by side, and stop them when the block ends."""
    try:
        for node in nodes:
            node.launch()
        for node in nodes:
            node.wait()
        yield
    finally:
        for node in nodes:
            node.stop()
