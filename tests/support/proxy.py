"""Run the `hybridproxy` command as a user would."""

import contextlib
import io
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from hybridproxy.embedded.node import Endpoint, free_port
from tests.support.forks import Forked, can_fork
from tests.support.programs import daemon

NATIVE = {"native_listen": "127.0.0.1:$NATIVE"}  # for a file whose proxy serves both protocols
COMMAND = [sys.executable, "-P", "-m", "hybridproxy"]


def start(words, *, env=None, fork=True, **options):
    """Like `subprocess.Popen`. Without `fork`, the process has imported only what it needs."""
    words, env = [*map(str, words)], {**os.environ, **(env or {})}
    if fork and can_fork(env):
        return Forked(words, env=env, **options)
    return subprocess.Popen([*COMMAND, *words], env=env, **options)


def run(*words, timeout=300, **options):
    """Run a command to its end. Check `returncode`, `stdout` and `stderr` yourself."""
    with NamedTemporaryFile("r") as stdout, NamedTemporaryFile("r") as stderr:
        with Path(stdout.name).open("a") as out, Path(stderr.name).open("a") as err:
            process = start(words, stdout=out, stderr=err, **options)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(words, status, stdout.read(), stderr.read())


def write_config(config, folder, listen=None, admin=None, native=None):
    """A dict gets `version` and two listeners. $LISTEN, $ADMIN and $NATIVE stand for the ports."""
    listen, admin = listen or free_port(), admin or free_port()
    if isinstance(config, dict):
        head = {"version": 1, "listen": "127.0.0.1:$LISTEN", "admin_listen": "127.0.0.1:$ADMIN"}
        text = io.StringIO()
        YAML().dump(head | config, text)
        config = text.getvalue()
    if "$NATIVE" in config:
        config = config.replace("$NATIVE", str(native or free_port()))
    # Processes that share the folder can draw the same port for a proxy that never starts.
    path = Path(folder) / f"proxy-{os.getpid()}-{listen}.yaml"
    path.write_text(config.replace("$LISTEN", str(listen)).replace("$ADMIN", str(admin)))
    return path


@dataclass(kw_only=True)
class Proxy(Endpoint):
    admin: Endpoint
    config: Path
    log: Path
    process: subprocess.Popen | Forked
    tcp_port: int  # named as a node's. It is open only if the file has $NATIVE.

    @property
    def pid(self):
        return self.process.pid

    def metric(self, name, **labels):
        """The sum of the samples that bear these labels, or None if there is none."""
        families = text_string_to_metric_families(self.admin.request(path="/metrics").text)
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


@contextlib.contextmanager
def proxy(config, folder, *, ready=True, **options):
    """Serve until the block ends. It waits for /readyz, or with `ready=False` for /healthz."""
    port, admin, native = free_port(), Endpoint(), free_port()
    path = write_config(config, folder, port, admin.port, native)
    log = path.with_suffix(".log")
    with daemon(
        ["serve", "--config", path],
        log,
        until=lambda: admin.answers("/readyz" if ready else "/healthz"),
        start=start,
        **options,
    ) as process:
        yield Proxy(port=port, admin=admin, config=path, log=log, process=process, tcp_port=native)
