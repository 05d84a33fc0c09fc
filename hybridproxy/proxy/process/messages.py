"""What the main process and a further worker tell each other."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple

from hybridproxy.config.schema import Config
from hybridproxy.config.server import Upstream
from hybridproxy.observability.telemetry import QueryRecord
from hybridproxy.tables.deployment import Standbys


class Start(NamedTuple):
    config_path: Path
    config: Config  # the last good one: the file may be broken by now
    number: int
    workers: int
    listening: tuple[int, ...]  # file descriptors, inherited
    counters: int


class Report(NamedTuple):
    records: list[QueryRecord]
    cache_bytes: int
    cache_entries: int


class SessionMoved(NamedTuple):
    session: bytes
    url: str


class StandbysFound(NamedTuple):
    upstream: Upstream  # for which they were found
    standbys: Standbys


Message = Start | Report | SessionMoved | StandbysFound | Literal["reload", "stop"]
