"""The catalogs, as the event loop sees them: never blocking, never for long, no secret told."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from hybridproxy.config.schema import Config
from hybridproxy.config.tables import IcebergRef
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.catalog import all_metadata, current_metadata, load_table, open_catalog
from hybridproxy.iceberg.storage import Commit
from hybridproxy.iceberg.threads import start

if TYPE_CHECKING:
    from pyiceberg.table import Table

    from hybridproxy.iceberg.manifests import CommitReader

_T = TypeVar("_T")
_PATIENCE_SECONDS, _RETRY_SECONDS = 30, 10
_SECRET_KEY = re.compile("secret|password|token|credential")


class IcebergError(HybridError):
    """The catalog or the storage behind it failed."""


class Commits:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._readers: dict[IcebergRef, CommitReader] = {}
        self._commits: dict[IcebergRef, Commit] = {}
        self._stuck: dict[IcebergRef, tuple[asyncio.Future[Any], float]] = {}

    async def current(self, reference: IcebergRef) -> Commit | None:
        """The last commit, or None if there is no such table. The same object while it lasts."""

        def look() -> Commit | None:
            known = self._commits.get(reference)
            if known and known.snapshot.metadata_location == current_metadata(
                self.config, reference
            ):
                return known
            table = load_table(self.config, reference)
            if table is None:
                self._commits.pop(reference, None)
                return None
            self._commits[reference] = commit = self._read(reference, table)
            return commit

        return await self._in_thread(reference, look)

    async def locations(self, catalog: str) -> dict[str, str] | None:
        """The metadata file of each of a catalog's tables, if it can list them at once."""
        with contextlib.suppress(IcebergError):
            every = IcebergRef(catalog=catalog, table="*.*")
            return await self._in_thread(every, lambda: all_metadata(self.config, catalog))
        return None

    async def at(self, reference: IcebergRef, metadata_location: str) -> Commit:
        """What any metadata file describes, committed or not."""

        def look() -> Commit:
            from pyiceberg.table import StaticTable

            # Credentials that the catalog vends expire, so they are asked for anew.
            table = load_table(self.config, reference)
            if table and table.metadata_location == metadata_location:
                return self._read(reference, table)
            properties = (
                table.io if table else open_catalog(self.config, reference.catalog)
            ).properties
            return self._read(reference, StaticTable.from_metadata(metadata_location, properties))

        return await self._in_thread(reference, look)

    def _read(self, reference: IcebergRef, table: Table) -> Commit:
        from hybridproxy.iceberg.manifests import CommitReader

        return self._readers.setdefault(reference, CommitReader()).read(table)

    async def _in_thread(self, reference: IcebergRef, work: Callable[[], _T]) -> _T:
        failure = f"Iceberg table {reference.table} in catalog {reference.catalog} cannot be read"
        # A call that hangs keeps its thread, so another is made only now and then.
        stuck, since = self._stuck.get(reference, (None, 0.0))
        if not stuck or stuck.done() or time.monotonic() - since > _RETRY_SECONDS:
            running = start(work)
            running.add_done_callback(lambda done: done.exception())  # it may end unheard
            await asyncio.wait([running], timeout=_PATIENCE_SECONDS)
            if not running.done():
                self._stuck[reference] = running, time.monotonic()
            elif error := running.exception():
                properties = self.config.catalogs.get(reference.catalog, {})
                raise IcebergError(f"{failure}: {without_secrets(error, properties)}")
            else:
                self._stuck.pop(reference, None)
                return running.result()
        raise IcebergError(f"{failure}: no answer")


def without_secrets(error: BaseException | str, properties: Mapping[str, str]) -> str:
    """The first line of a catalog's or a storage's error. `properties` are the catalog's."""
    text = (str(error).splitlines() or [type(error).__name__])[0]
    for key, value in properties.items():
        if value and _SECRET_KEY.search(key):
            text = text.replace(value, "[HIDDEN]")
    return re.sub(r"(://[^/:@\s]*):[^@\s]*@", r"\1:[HIDDEN]@", text)[:400]
