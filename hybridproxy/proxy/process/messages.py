"""What the main process and a further worker tell each other."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple

from hybridproxy.config.schema import Config
from hybridproxy.observability.telemetry import QueryRecord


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


Message = Start | Report | SessionMoved | Literal["reload", "stop"]
