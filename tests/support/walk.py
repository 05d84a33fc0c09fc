"""The walk in docs/tiering.md, as a user would type it, against the output that it shows."""

import contextlib
import re
import shlex
import subprocess

from hybridproxy.embedded import sample
from hybridproxy.embedded.node import Endpoint, free_port, running, shards
from tests.support.programs import ROOT, daemon

FINGERPRINT = "SELECT count(), sum(cityHash64(event_time, user_id, url, tags)) FROM db.{}"
DASHBOARDS = [
    *["SELECT country, sum(revenue) FROM db.events GROUP BY country"] * 3,
    *["SELECT count() FROM db.events WHERE event_date >= '2025-12-01' AND status = 500"] * 2,
    "SELECT uniqExact(user_id) FROM db.events WHERE url LIKE '/search%'",
]


def steps(url):
    page = (ROOT / "docs/tiering.md").read_text().replace("http://127.0.0.1:8123", url)
    session = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    for step in session.split("$ hybridproxy ")[1:]:
        line, _, shown = step.partition("\n")
        yield shlex.split(line), shown


def lasting(output):
    """Without what differs from run to run."""
    output = re.sub(r"(?s)Slower:.*?(?=^Round the proxy)|(?<=\s)-(?=\s)", "", output, flags=re.M)
    return re.sub(
        r"[\d.]+ (MB|kB|bytes|ms|s)\b|\S+ \S+ UTC|(?<=Local columns:).*", "", output
    ).split()


def walk(command, tmp_path):
    [node] = shards(tmp_path / "server")[:1]
    hybrid, admin, file = Endpoint(), Endpoint(), tmp_path / "hybrid.yaml"
    with running([node]), contextlib.ExitStack() as background:
        node.sql("CREATE DATABASE db")
        sample.load_mergetree([node], "db.events", 1_000_000)
        expected = node.sql(FINGERPRINT.format("events"), log_queries="0")
        for words, shown in steps(node.url):
            if words[-1] == "&":
                text = file.read_text() + "trim_grace: 1s\n"
                text = text.replace(":8124", f":{hybrid.port}").replace(":8125", f":{admin.port}")
                file.write_text(text.replace(":9124", f":{free_port()}"))
                ready, log = lambda: admin.answers("/readyz"), tmp_path / "serve.log"
                background.enter_context(daemon([*command, *words[:-1]], log, ready, cwd=tmp_path))
                for query in DASHBOARDS:
                    hybrid.sql(query)
            else:
                result = subprocess.run(
                    [*command, *words], cwd=tmp_path, capture_output=True, text=True
                )
                assert result.returncode == 0, result.stdout + result.stderr
                assert lasting(result.stdout) == lasting(shown)
        assert hybrid.sql(FINGERPRINT.format("events")) == expected
        assert node.sql(FINGERPRINT.format("events__all")) == expected
        assert node.sql("SELECT min(event_date) FROM db.events") == "2025-07-01\n"
