"""Have a hot table keep each row's block number. It is the one change that we make to it."""

from __future__ import annotations

import re
from dataclasses import replace

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.mover.mutation import OWN_SETTINGS, on_each
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.tables.offsets import SETTING


def lacks_numbers(pair: TierPair) -> bool:
    """Whether the next move will turn the setting on. A table that turns it off keeps it so."""
    source = pair.source
    is_chosen = re.search(rf"\b{SETTING} = (0|false)\b", source.engine.engine_full)
    return source.may_have_offsets and not source.numbers_blocks and not is_chosen


async def number_blocks(pair: TierPair, progress: Progress) -> None:
    """It rewrites no part. Without it a move still works, but a trim needs a pause in late rows."""
    if not lacks_numbers(pair):
        return
    table = pair.source.local
    statement = f"ALTER TABLE {table.sql} MODIFY SETTING {SETTING} = 1"
    try:
        async with pair.servers() as servers:
            await on_each(servers, lambda server: server.execute(statement, OWN_SETTINGS))
    except ClickHouseError as error:
        progress.note(f"Warning: {SETTING} cannot be set on {table}: {brief(error)}.")
        return
    progress.note(f"Set {SETTING} = 1 on {table}")
    pair.source = replace(pair.source, numbers_blocks=True)
