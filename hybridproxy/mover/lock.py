"""One mover at a time for each table.

The turn is in the catalog: see `iceberg/turn.py`. A lock in ClickHouse, which ends with its
process, queues the movers that share a server, and tells them at once that a holder is dead.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator

from hybridproxy.clickhouse.lock import BusyError, Lock
from hybridproxy.clickhouse.servers import SERVER_NAME
from hybridproxy.clickhouse.settings import PROMPT
from hybridproxy.config.tables import IcebergRef
from hybridproxy.errors import HybridError
from hybridproxy.iceberg import side_files
from hybridproxy.iceberg.catalog import load_table
from hybridproxy.iceberg.commits import IcebergError, without_secrets
from hybridproxy.iceberg.threads import StorageError, in_thread
from hybridproxy.iceberg.turn import Turn, holding
from hybridproxy.ledger.encoding import decode
from hybridproxy.ledger.state import Holder, Ledger
from hybridproxy.model import TableName
from hybridproxy.mover.progress import Progress
from hybridproxy.tables.deployment import Deployment

SILENCE_SECONDS = 20.0  # after which a holder on other servers is taken for dead
_PATIENCE_SECONDS = 3600
_LOOK_SECONDS = 0.5


@contextlib.asynccontextmanager
async def mover_lock(
    deployment: Deployment, name: TableName, progress: Progress, *, wait: bool = True
) -> AsyncIterator[Callable[[], None]]:
    """Yields a check that raises once the lock in ClickHouse is lost.

    It commits nothing: the mover's first commit takes the turn.
    """
    with naming_storage(deployment, name):
        async with contextlib.AsyncExitStack() as held:
            lock = await _lock(deployment, name, progress, wait, held)
            servers = [await each.value(f"SELECT {SERVER_NAME}", PROMPT) for each in lock.replicas]
            for lake in await _lakes_of(deployment, name):
                turn = Turn(servers, await _when_free(deployment, lake, servers, progress, wait))
                held.enter_context(holding(lake.catalog, lake.table, turn))
                held.push_async_callback(in_thread, turn.stop_pulses)
            yield lock.check


@contextlib.contextmanager
def naming_storage(deployment: Deployment, name: TableName) -> Iterator[None]:
    """Tell of a failure of the catalog or the storage, without their secrets."""
    try:
        yield
    except StorageError as error:
        catalogs = deployment.config.catalogs
        known = {f"{c} {key}": value for c in catalogs for key, value in catalogs[c].items()}
        cause = without_secrets(error.cause, known)
        advice = side_files.RIGHTS if side_files.is_denied(error.cause) else "Run it again."
        raise HybridError(f"{name}: {error}: {cause}\nNothing is lost. {advice}") from None


async def _lock(
    deployment: Deployment,
    name: TableName,
    progress: Progress,
    wait: bool,
    held: contextlib.AsyncExitStack,
) -> Lock:
    try:
        return await held.enter_async_context(deployment.lock(name, "mover", wait=1))
    except BusyError:
        if not wait:
            raise
    progress.step(f"Waiting for another mover to finish with {name}")
    return await held.enter_async_context(deployment.lock(name, "mover", wait=_PATIENCE_SECONDS))


async def _lakes_of(deployment: Deployment, name: TableName) -> list[IcebergRef]:
    table = deployment.config.hybrid_tables.get(name) or await deployment.read(name)
    lakes = [segment.iceberg for segment in table.segments if segment.iceberg] if table else []
    return list(dict.fromkeys(lakes))


async def _when_free(
    deployment: Deployment, lake: IcebergRef, servers: list[str], progress: Progress, wait: bool
) -> set[str]:
    """Wait until no living mover holds the turn. Gives the ledger's token, if it can be read."""
    try:
        commit = await deployment.commits.current(lake)
    except IcebergError:
        return set()  # a command that needs the catalog says so itself
    ledger = commit.ledger if commit else Ledger()
    if holder := _holder_elsewhere(ledger, servers):
        progress.step(f"Waiting for a mover on {holder.servers[0]} to finish with {lake.table}")
        ledger = await _outwait_holder(deployment, lake, servers, _PATIENCE_SECONDS if wait else 0)
    return {ledger.token}


def _holder_elsewhere(ledger: Ledger, servers: list[str]) -> Holder | None:
    """A holder that had the lock on one of our servers has lost it, or we would not have it."""
    holder = ledger.holder
    return holder if holder and set(holder.servers).isdisjoint(servers) else None


async def _outwait_holder(
    deployment: Deployment, lake: IcebergRef, servers: list[str], patience: float
) -> Ledger:
    """Its commits and its pulse are its signs of life. No clocks are compared."""
    began = heard_at = time.monotonic()
    ledger, pulse = await in_thread(_signs_of_life, deployment, lake)
    while _holder_elsewhere(ledger, servers) and time.monotonic() - heard_at < SILENCE_SECONDS:
        await asyncio.sleep(_LOOK_SECONDS)
        before = ledger.token, pulse
        ledger, pulse = await in_thread(_signs_of_life, deployment, lake)
        if (ledger.token, pulse) != before:
            heard_at = time.monotonic()
            if ledger.holder and heard_at - began > patience:
                raise BusyError(f"Another mover is at work on {lake.table}.")
    return ledger


def _signs_of_life(deployment: Deployment, lake: IcebergRef) -> tuple[Ledger, bytes]:
    table = load_table(deployment.config, lake)
    if table is None:
        return Ledger(), b""
    ledger = decode(table.properties, lake.table)
    return ledger, side_files.content(table.io, ledger.holder.pulse) if ledger.holder else b""
