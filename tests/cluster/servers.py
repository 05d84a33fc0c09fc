"""ZooKeeper, and servers of the `clickhouse` program on PATH that replicate through it."""

import contextlib
import shutil
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from hybridproxy.embedded.node import Endpoint, free_port, wait_until
from tests.mover.tiering import KEEPER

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
  <zookeeper><node><host>127.0.0.1</host><port>{node.keeper.port}</port></node></zookeeper>
  <distributed_ddl><path>/clickhouse/task_queue/ddl</path></distributed_ddl>
  <macros><shard>{node.shard}</shard><replica>{node.replica}</replica></macros>
  <remote_servers><main>{shards}</main></remote_servers>
</clickhouse>
"""
_MANAGES = "<access_management>1</access_management>"
_KEEPER = KEEPER.replace("<networks>", f"{_MANAGES}<networks>")
_USERS = f"""<clickhouse>
  <profiles><default><mutations_sync>0</mutations_sync></default></profiles>
  <quotas><default/></quotas>
  <users>
    <default><password/><networks><ip>127.0.0.1</ip></networks>{_MANAGES}</default>
    {_KEEPER}
  </users>
</clickhouse>
"""


@dataclass(kw_only=True)
class _Program:
    """It keeps its data in `home` between starts."""

    folder: Path  # that all servers may read
    process: subprocess.Popen | None = None

    def launch(self):
        with (self.home / "server.log").open("ab") as log:
            self.process = subprocess.Popen(self._command(), cwd=self.home, stdout=log, stderr=log)

    def wait(self):
        wait_until(lambda: self.process.poll() is not None or self._listens(), self.home.name)
        assert self.process.poll() is None, (self.home / "server.log").read_text()[-3000:]

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @contextlib.contextmanager
    def down(self):
        """It is killed, and started again when the block ends."""
        self.stop()
        try:
            yield
        finally:
            self.launch()
            self.wait()


@dataclass(kw_only=True)
class ZooKeeper(_Program):
    port: int = field(default_factory=free_port)

    @property
    def home(self):
        return self.folder / "zookeeper"

    def configure(self):
        settings = {
            "dataDir": self.home,
            "clientPortAddress": "127.0.0.1",
            "clientPort": self.port,
            "admin.enableServer": "false",
            "forceSync": "no",
        }
        self.home.mkdir()
        (self.home / "zoo.cfg").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))

    def _command(self):
        if not shutil.which("java") or not all(jar.exists() for jar in _JARS):
            raise RuntimeError(
                "This needs ZooKeeper. Run: apt-get install default-jre-headless libzookeeper-java"
            )
        options = ["-Xmx256m", "-XX:TieredStopAtLevel=1", "-cp", ":".join(map(str, _JARS))]
        return ["java", *options, "org.apache.zookeeper.server.ZooKeeperServerMain", "zoo.cfg"]

    def _listens(self):
        """It listens a moment before it takes sessions."""
        address = "127.0.0.1", self.port
        with contextlib.suppress(OSError), socket.create_connection(address, 5) as asking:
            asking.sendall(b"srvr")
            return b"Zookeeper version" in asking.recv(100)
        return False


@dataclass(kw_only=True)
class Server(_Program, Endpoint):
    keeper: ZooKeeper
    shard: int
    replica: str
    tcp_port: int = field(default_factory=free_port)
    interserver_port: int = field(default_factory=free_port)

    @property
    def home(self):
        return self.folder / self.replica

    def configure(self, shards):
        self.home.mkdir()
        (self.home / "config.xml").write_text(_CONFIG.format(node=self, shards=shards))
        (self.home / "users.xml").write_text(_USERS)

    def wait_until_writable(self):
        """Until each of its Replicated tables has a session in Keeper."""
        cut_off = "is_readonly OR is_session_expired OR zookeeper_exception != ''"
        select = f"SELECT countIf({cut_off}), max(active_replicas) >= 0 FROM system.replicas"
        wait_until(lambda: self.request(select).text.startswith("0\t"), "a session in Keeper")

    def _command(self):
        if not (program := shutil.which("clickhouse")):
            raise RuntimeError(
                "This needs `clickhouse` on PATH: https://clickhouse.com/docs/install"
            )
        return [program, "server", f"--config-file={self.home}/config.xml"]

    def _listens(self):
        with socket.socket() as probe:
            is_open = probe.connect_ex(("127.0.0.1", self.interserver_port)) == 0
        return is_open and self.answers()


def _shard_xml(servers):
    replicas = "".join(
        f"<replica><host>127.0.0.1</host><port>{each.tcp_port}</port></replica>" for each in servers
    )
    return f"<shard><internal_replication>true</internal_replication>{replicas}</shard>"


@contextlib.contextmanager
def cluster(folder, shards):
    """Yields the servers of the cluster `main`, two replicas for each shard in turn."""
    keeper = ZooKeeper(folder=folder)
    servers = [
        Server(folder=folder, keeper=keeper, shard=shard, replica=f"s{shard}{letter}")
        for shard in range(1, shards + 1)
        for letter in "ab"
    ]
    layout = "".join(_shard_xml(servers[at : at + 2]) for at in range(0, len(servers), 2))
    with contextlib.ExitStack() as running:
        keeper.configure()
        running.callback(keeper.stop)
        keeper.launch()
        keeper.wait()
        for server in servers:
            server.configure(layout)
            running.callback(server.stop)
            server.launch()
        for server in servers:
            server.wait()
        yield servers
