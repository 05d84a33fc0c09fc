"""The demo's folder and its processes."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hybridproxy.config.edit import set_value
from hybridproxy.errors import HybridError
from hybridproxy.tables.errors import PROGRAM_VARIABLE

_FORMAT = 1
_MARKER = "demo.json"
_FILE = """\
# Save this file, and the proxy follows within two seconds.
version: 1
listen: {listen}  # the demo sets these four addresses at each start
native_listen: {native_listen}
admin_listen: {admin_listen}
upstream:
  url: {url}
catalogs:
  lake:
    type: sql
    uri: {catalog}
    warehouse: {warehouse}
trim_grace: 10s  # short, so that you need not wait to try `trim`
tables:
  db.events:  # a Distributed table, tiered under its own name
    tier_by: event_date
    watermarks:
      hot_from: 2025-01-01  # an earlier date applies at once; a later one is held until a move
"""
# Like a node, it leaves when its parent does, even one that was killed.
_SERVE = """
import os, signal, threading
threading.Thread(
    target=lambda: (os.read(0, 1), os.kill(os.getpid(), signal.SIGTERM)), daemon=True
).start()
from hybridproxy.cli import main
main()
"""


class Ports(NamedTuple):
    """Named as the keys of the file."""

    listen: int
    native_listen: int
    admin_listen: int


@dataclass(frozen=True)
class DemoFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "hybrid.yaml"

    @property
    def log(self) -> Path:
        return self.path / "proxy.log"

    @property
    def loaded(self) -> bool:
        return (self.path / _MARKER).read_text() == self._marker_text()

    def mark_loaded(self) -> None:
        (self.path / _MARKER).write_text(self._marker_text())

    def _marker_text(self) -> str:
        # With the path, because Iceberg's metadata names its files by theirs.
        return json.dumps({"format": _FORMAT, "path": str(self.path)})

    def write_config(self, warehouse: Path, ports: Ports, url: str) -> None:
        """A file from an earlier run keeps its edits, and gets only the new addresses."""
        addresses = {key: f"127.0.0.1:{port}" for key, port in ports._asdict().items()}
        if self.loaded:
            for key, address in addresses.items():
                set_value(self.config, [key], address)
            set_value(self.config, ["upstream", "url"], url)
            return
        warehouse.mkdir(parents=True)
        text = _FILE.format(
            **addresses,
            url=url,
            catalog=json.dumps(f"sqlite:///{self.path}/catalog.db", ensure_ascii=False),
            warehouse=json.dumps(f"file://{warehouse}", ensure_ascii=False),
        )
        self.config.write_text(text, "utf-8")

    def clear_unfinished(self) -> None:
        if self.loaded:
            return
        if (self.path / _MARKER).read_text():
            raise HybridError(
                f"{self.path} was moved, or made by another release. Name an empty --data-dir."
            )
        for shard in self.path.glob("shard[0-9]"):
            shutil.rmtree(shard)
        (self.path / "catalog.db").unlink(missing_ok=True)


@contextlib.contextmanager
def demo_folder(given: Path | None) -> Iterator[DemoFolder]:
    """Lock the demo's folder for this process. Without a path, make a temporary one."""
    with contextlib.ExitStack() as cleanup:
        if given is None:
            given = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hybridproxy-")))
        folder = DemoFolder(given.resolve())
        # PyIceberg reads the path as a URL, and ClickHouse as a pattern.
        if odd := re.search(r"[#?%;*{}]", str(folder.path)):
            raise HybridError(f"Iceberg cannot use a path with {odd[0]}. Name another --data-dir.")
        marker = folder.path / _MARKER
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            if not marker.exists() and any(folder.path.iterdir()):
                raise HybridError(f"{given} holds other files. Name an empty --data-dir.")
            fcntl.flock(cleanup.enter_context(marker.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HybridError(f"Another demo is running in {given}.") from None
        except OSError as error:
            raise HybridError(f"{given}: cannot be written: {error.strerror}.") from None
        folder.clear_unfinished()
        yield folder


def require_free(port: int, option: str) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        why = (error.strerror or "").partition(" (")[0].lower()
        raise HybridError(
            f"Port {port} cannot be used: {why}. Stop what has it, or choose another with {option}."
        ) from None


@contextlib.contextmanager
def serving(folder: DemoFolder, program: str) -> Iterator[subprocess.Popen[bytes]]:
    with folder.log.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, "serve", "--config", str(folder.config)],
            cwd=folder.path,
            env={**os.environ, PROGRAM_VARIABLE: program},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        try:
            process.communicate(timeout=5)  # closes its input
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
