"""A refresh has a deadline, and a table that hangs in it holds up no other."""

import asyncio

from hybridproxy.config.load import load
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.runtime import registry as module


def test_a_table_that_hangs_delays_no_other(lab, monkeypatch):
    lab.overlapping()
    config, other = lab.config(), lab.name._replace(name="u")
    config["tables"][str(other)] = config["tables"][str(lab.name)]
    path, apply, hung = lab.file(config), Publisher.apply, []

    async def hang_on_the_first(publisher, name, *arguments, **named):
        if name == lab.name:
            hung.append(name)
            await asyncio.Event().wait()
        return await apply(publisher, name, *arguments, **named)

    async def refresh_twice():
        registry = module.Registry(path, load(path))
        try:
            with monkeypatch.context() as patch:
                patch.setattr(module, "_REFRESH_SECONDS", 0.5)
                while other not in registry.tables:
                    await registry.refresh()
            monkeypatch.setattr(module, "_STUCK_SECONDS", 0)
            monkeypatch.setattr(module, "_REFRESH_SECONDS", 3600)
            await registry.refresh()
            return set(registry.tables) & {lab.name, other}  # the servers are shared
        finally:
            await registry.close()

    monkeypatch.setattr(Publisher, "apply", hang_on_the_first)
    monkeypatch.setattr(module, "_TURN_SECONDS", 0.01)
    assert asyncio.run(asyncio.wait_for(refresh_twice(), 60)) == {other}
    assert hung == [lab.name]
