"""Hold a table's merges back while a trim hands its parts over.

Only progress rests on this, and it cannot choke the table: a partition still merges once it has
half the parts at which ClickHouse delays inserts. The ledger has the table's own settings, so any
later mover puts them back after a kill.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.servers import Server
from hybridproxy.errors import command_line
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import MergeSettingsNoted
from hybridproxy.mover.mutation import OWN_SETTINGS, on_each
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress

_LEAST, _MOST = "min_parts_to_merge_at_once", "max_parts_to_merge_at_once"
SETTINGS_IN_WORDS = f"the settings {_LEAST} and {_MOST}"
_LIMITS = ("parts_to_delay_insert", "parts_to_throw_insert")
_MAX_PARTS = 1000  # the merge selector looks at no more


@contextlib.asynccontextmanager
async def holding_merges(
    pair: TierPair, servers: Sequence[Server], progress: Progress
) -> AsyncIterator[None]:
    """Within it the pair's ranges have offsets. A trim that it leaves unsettled keeps the hold."""
    assert pair.lake
    own = {server.name: await _own_settings(pair, server, (_LEAST, _MOST)) for server in servers}
    await in_thread(pair.lake.begin)
    pair.ledger.apply(MergeSettingsNoted(own))
    await in_thread(pair.lake.save)
    try:
        await on_each(servers, lambda server: _hold(pair, server, progress))
        pair.source = replace(pair.source, merges_are_held=True)
        yield
    finally:
        pair.source = replace(pair.source, merges_are_held=False)
        if not (pair.ledger.trim and pair.ledger.trim.sent):
            await release_merges(pair, servers)


async def release_merges(pair: TierPair, servers: Sequence[Server]) -> None:
    """Put the table's own settings back, as the ledger has them."""
    assert pair.lake
    own = pair.ledger.held_merges
    held = [server for server in servers if server.name in own]
    await on_each(held, lambda server: _put_back(pair, server, own[server.name]))
    await in_thread(pair.lake.begin)
    pair.ledger.apply(MergeSettingsNoted({}))
    await in_thread(pair.lake.save)


def hold_alarms(pair: TierPair) -> list[str]:
    """The ledger does not say whether the trim is still running."""
    if not pair.ledger.held_merges:
        return []
    return [
        f"A trim holds the merges of {pair.source.local} back, by {SETTINGS_IN_WORDS}. If none is "
        f"running, end that with: {command_line('trim', pair.definition.name)}"
    ]


async def _hold(pair: TierPair, server: Server, progress: Progress) -> None:
    select = f"SELECT name, value FROM system.merge_tree_settings WHERE name IN {_LIMITS}"
    limits = {name: int(value) for name, value in await server.rows(select)}
    limits |= await _own_settings(pair, server, _LIMITS)
    # ClickHouse lowers the most as a partition fills up, and it must stay above the least.
    most = min([_MAX_PARTS, *(limit for limit in limits.values() if limit)])
    try:
        await _alter(pair, server, f"MODIFY SETTING {_LEAST} = {most // 2}, {_MOST} = {most}")
    except ClickHouseError as error:
        if not is_denied(error):
            raise
        progress.note(f"Warning: the merges of {pair.source.local} may not be held back.")


async def _put_back(pair: TierPair, server: Server, own: Mapping[str, int]) -> None:
    present = await _own_settings(pair, server, (_LEAST, _MOST))
    for name, value in present.items():  # the least comes first, so that merges never stop
        if name not in own:
            await _alter(pair, server, f"RESET SETTING {name}")
        elif value != own[name]:
            await _alter(pair, server, f"MODIFY SETTING {name} = {own[name]}")


async def _own_settings(pair: TierPair, server: Server, names: Sequence[str]) -> dict[str, int]:
    """Those of them that the table's definition sets, on that server."""
    select = f"SELECT engine_full FROM system.tables WHERE {pair.source.local.condition()}"
    [[engine]] = await server.rows(select)
    found = {name: re.search(rf"\b{name} = '?(\d+)", engine) for name in names}
    return {name: int(match[1]) for name, match in found.items() if match}


async def _alter(pair: TierPair, server: Server, command: str) -> None:
    await server.execute(f"ALTER TABLE {pair.source.local.sql} {command}", OWN_SETTINGS)
