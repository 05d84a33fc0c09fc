"""One mover at a time for each table."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from hybridproxy.clickhouse.lock import BusyError
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.commits import without_secrets
from hybridproxy.iceberg.threads import StorageError
from hybridproxy.model import TableName
from hybridproxy.mover.progress import Progress
from hybridproxy.tables.deployment import Deployment

_PATIENCE_SECONDS = 3600


@contextlib.asynccontextmanager
async def mover_lock(
    deployment: Deployment, name: TableName, progress: Progress, *, wait: bool = True
) -> AsyncIterator[Callable[[], None]]:
    """Yields a check that raises once the turn is lost. The lock only saves wasted work: what
    keeps two movers apart is that each commit demands the ledger's token."""
    with naming_storage(deployment, name):
        async with contextlib.AsyncExitStack() as held:
            yield await _lock(deployment, name, progress, wait, held)


@contextlib.contextmanager
def naming_storage(deployment: Deployment, name: TableName) -> Iterator[None]:
    """Tell of a failure of the catalog or the storage, without their secrets."""
    try:
        yield
    except StorageError as error:
        catalogs = deployment.config.catalogs
        known = {f"{c} {key}": value for c in catalogs for key, value in catalogs[c].items()}
        cause = without_secrets(error.cause, known)
        raise HybridError(f"{name}: {error}: {cause}\nNothing is lost. Run it again.") from None


async def _lock(
    deployment: Deployment,
    name: TableName,
    progress: Progress,
    wait: bool,
    held: contextlib.AsyncExitStack,
) -> Callable[[], None]:
    try:
        lock = await held.enter_async_context(deployment.lock(name, "mover", wait=1))
    except BusyError:
        if not wait:
            raise
        progress.step(f"Waiting for another mover to finish with {name}")
        lock = await held.enter_async_context(
            deployment.lock(name, "mover", wait=_PATIENCE_SECONDS)
        )
    return lock.check
