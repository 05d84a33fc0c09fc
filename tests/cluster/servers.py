"""ZooKeeper, and servers of the `clickhouse` program on PATH that replicate through it."""

import contextlib
import shutil
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from hybridproxy.embedded.node import Endpoint, free_port, wait_until
from tests.mover.tiering import KEEPER
from tests.support.programs import daemon

_JARS = [Path("/usr/share/java", name) for name in ("zookeeper.jar", "slf4j-nop.jar")]
_CONFIG = """<clickhouse>
  <path>{node.home}/data/</path>
  <user_files_path>{node.folder}</user_files_path>
  <listen_host>127.0.0.1</listen_host>
  <http_port>{node.port}</http_port>
  <tcp_port>{node.tcp_port}</tcp_port>
  <interserver_http_host>127.0.0.1</interserver_http_host>
  <interserver_http_port>{node.interserver_port}</interserver_http_port>
  <users_config>users.xml</users_config>
  <query_log><table>query_log</table></query_log>
  <background_schedule_pool_size>32</background_schedule_pool_size>
  <zookeeper><node><host>127.0.0.1</host><port>{keeper}</port></node></zookeeper>
  <distributed_ddl><path>/clickhouse/task_queue/ddl</path></distributed_ddl>
  <macros><shard>{node.shard}</shard><replica>{node.replica}</replica></macros>
  <remote_servers><main>{shards}</main></remote_servers>
</clickhouse>
"""
_USERS = f"""<clickhouse>
  <profiles><default><mutations_sync>0</mutations_sync></default></profiles>
  <quotas><default/></quotas>
  <users>
    <default><password/><networks><ip>127.0.0.1</ip></networks></default>
    {KEEPER}
  </users>
</clickhouse>
"""


@dataclass(kw_only=True)
class Server(Endpoint):
    folder: Path  # that all servers may read
    shard: int
    replica: str
    tcp_port: int = field(default_factory=free_port)
    interserver_port: int = field(default_factory=free_port)
    process: subprocess.Popen | None = None

    @property
    def home(self):
        return self.folder / self.replica

    def launch(self):
        command = [_program(), "server", f"--config-file={self.home}/config.xml"]
        with (self.home / "server.log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.home, stdout=log, stderr=log)

    def wait(self):
        wait_until(lambda: self.process.poll() is not None or self._listens(), self.replica)
        assert self.process.poll() is None, (self.home / "server.log").read_text()[-3000:]

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _listens(self):
        return _is_open(self.interserver_port) and self.answers()


def _program():
    if not (found := shutil.which("clickhouse")):
        raise RuntimeError("This needs `clickhouse` on PATH: https://clickhouse.com/docs/install")
    return found


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _is_serving(port):
    """ZooKeeper listens a moment before it takes sessions."""
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 5) as asking:
        asking.sendall(b"srvr")
        return b"Zookeeper version" in asking.recv(100)
    return False


@contextlib.contextmanager
def _zookeeper(folder):
    """Yields its port."""
    if not shutil.which("java") or not all(jar.exists() for jar in _JARS):
        raise RuntimeError(
            "This needs ZooKeeper. Run: apt-get install default-jre-headless libzookeeper-java"
        )
    port = free_port()
    settings = {
        "dataDir": folder / "zookeeper",
        "clientPortAddress": "127.0.0.1",
        "clientPort": port,
        "admin.enableServer": "false",
        "forceSync": "no",
    }
    config = folder / "zookeeper.cfg"
    config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    command = ["java", "-Xmx256m", "-XX:TieredStopAtLevel=1", "-cp", ":".join(map(str, _JARS))]
    command += ["org.apache.zookeeper.server.ZooKeeperServerMain", config]
    with daemon(command, folder / "zookeeper.log", until=lambda: _is_serving(port)):
        yield port


def _shard_xml(servers):
    replicas = "".join(
        f"<replica><host>127.0.0.1</host><port>{each.tcp_port}</port></replica>" for each in servers
    )
    return f"<shard><internal_replication>true</internal_replication>{replicas}</shard>"


@contextlib.contextmanager
def cluster(folder, shards):
    """Yields the servers of the cluster `main`, two replicas for each shard in turn."""
    servers = [
        Server(folder=folder, shard=shard, replica=f"s{shard}{letter}")
        for shard in range(1, shards + 1)
        for letter in "ab"
    ]
    layout = "".join(_shard_xml(servers[at : at + 2]) for at in range(0, len(servers), 2))
    with _zookeeper(folder) as keeper, contextlib.ExitStack() as running:
        for server in servers:
            server.home.mkdir()
            config = _CONFIG.format(node=server, keeper=keeper, shards=layout)
            (server.home / "config.xml").write_text(config)
            (server.home / "users.xml").write_text(_USERS)
            running.callback(server.stop)
            server.launch()
        for server in servers:
            server.wait()
        yield servers
