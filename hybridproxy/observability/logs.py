"""The log: one JSON object a line, on standard error."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping


def line(at: float, level: str, event: str, fields: Mapping[str, object]) -> str:
    """Escapes all but printable ASCII, so that no value can forge a line or steer a terminal."""
    stamp = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(at))}.{int(at % 1 * 1000):03}Z"
    return json.dumps({"time": stamp, "level": level, "event": event, **fields})


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"message": record.getMessage()}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        package = record.name.removeprefix("hybridproxy.").partition(".")[0]
        event = "server" if package in ("proxy", "router") else package
        return line(record.created, record.levelname.lower(), event, fields)


def configure() -> None:
    """Log the proxy's own messages, and only the warnings of libraries."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("hybridproxy").setLevel(logging.INFO)
    logging.captureWarnings(True)
