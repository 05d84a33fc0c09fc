"""Run `hybridproxy demo`, and read what it prints as a newcomer would."""

import contextlib
import re
from pathlib import Path

from hybridproxy.embedded.node import Endpoint, free_port
from tests.support.programs import daemon
from tests.support.proxy import COMMAND, Proxy


@contextlib.contextmanager
def demo(folder, *options, command=COMMAND):
    port, admin = free_port(), Endpoint()
    log = folder / f"demo-{port}.txt"
    with daemon(
        [*command, "demo", "--port", str(port), "--admin-port", str(admin.port), *options],
        log,
        until=lambda: "Ctrl-C stops everything" in log.read_text(),
        cwd=folder,
    ) as process:
        config = Path(re.search(r"File to edit +(.+)", log.read_text())[1])
        native = int(re.search(r"Native port +127.0.0.1:(\d+)", log.read_text())[1])
        yield Proxy(
            port=port, admin=admin, config=config, log=log, process=process, tcp_port=native
        )


def edit_watermark(hybrid, value):
    text = re.sub(r"hot_from: [^#\n]+", f"hot_from: {value}  ", hybrid.config.read_text())
    draft = hybrid.config.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(hybrid.config)


def segments_on(hybrid, day):
    reply = hybrid.request(f"SELECT count() FROM db.events WHERE event_date = '{day}'")
    return reply.headers.get("x-hybrid-segments")
