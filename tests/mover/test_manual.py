"""The commands in docs/tiering.md, in order, as a user would type them."""

import contextlib
import re
import shlex

from hybridproxy.embedded import sample
from hybridproxy.embedded.node import Endpoint
from tests.support.programs import ROOT, daemon
from tests.support.proxy import COMMAND, run

FINGERPRINT = "SELECT count(), sum(cityHash64(event_time, user_id, url, tags)) FROM db.{}"


def test_the_commands_tier_a_table(nodes, tmp_path):
    page = (ROOT / "docs/tiering.md").read_text().replace("http://127.0.0.1:8123", nodes[0].url)
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    sample.load_sharded(nodes, "events_hot", 24_000)
    expected = nodes[0].sql(FINGERPRINT.format("events_hot"))
    hybrid, admin, file = Endpoint(), Endpoint(), tmp_path / "hybrid.yaml"
    with contextlib.ExitStack() as background:
        for line in lines:
            program, *words = shlex.split(line)
            assert program == "hybridproxy"
            if words[-1] == "&":
                text = re.sub(r"(?m)^trim_grace:.*\n", "", file.read_text()) + "trim_grace: 1s\n"
                text = text.replace(":8124", f":{hybrid.port}").replace(":8125", f":{admin.port}")
                file.write_text(text)
                ready, log = lambda: admin.answers("/readyz"), tmp_path / "serve.log"
                background.enter_context(daemon([*COMMAND, *words[:-1]], log, ready, cwd=tmp_path))
            else:
                result = run(*words, cwd=tmp_path)
                assert result.returncode == 0, line + result.stdout + result.stderr
        assert hybrid.sql(FINGERPRINT.format("events")) == expected
    for node in nodes:
        assert node.sql("SELECT min(event_date) FROM db.events_hot_local") == "2025-07-01\n"
