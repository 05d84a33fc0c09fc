"""Servers that cannot be used are refused by name, before anything changes."""

from hybridproxy.clickhouse import capabilities
from tests.support.proxy import write_config
from tests.support.tcp import relay


def test_a_server_older_than_the_oldest_is_refused(tiering, monkeypatch):
    table = tiering()
    monkeypatch.setattr(capabilities, "OLDEST", (99, 1))
    said = table.move("2025-03-01", fails=True)
    assert f"is {table.sql('SELECT version()').strip()}, and hybridproxy needs 99.1" in said


def test_a_load_balancer_is_refused(table, nodes):
    with relay(*(node.port for node in nodes)) as balancer:
        config = table.config()
        config["upstream"]["url"] = f"http://127.0.0.1:{balancer.port}"
        table.path = write_config(config, table.folder)
        assert "leads to several servers" in table.move("2025-03-01", fails=True)
    assert not table.stored_files()
