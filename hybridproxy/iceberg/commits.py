"""The catalogs, as the event loop sees them: never blocking, never for long, no secret told."""

from __future__ import annotations

import asyncio
import contextlib
import re
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from hybridproxy.config.schema import Config
from hybridproxy.config.tables import IcebergRef
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.catalog import current_metadata, load_table, open_catalog
from hybridproxy.iceberg.storage import Commit

if TYPE_CHECKING:
    from pyiceberg.table import Table

    from hybridproxy.iceberg.manifests import CommitReader

_T = TypeVar("_T")
_PATIENCE_SECONDS = 30
_SECRET_KEY = re.compile("secret|password|token|credential")


class IcebergError(HybridError):
    """The catalog or the storage behind it failed."""


class Commits:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._readers: dict[IcebergRef, CommitReader] = {}
        self._commits: dict[IcebergRef, Commit] = {}
        self._stuck: dict[IcebergRef, threading.Thread] = {}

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

    async def at(self, reference: IcebergRef, metadata_location: str) -> Commit:
        """What any metadata file describes, committed or not."""

        def look() -> Commit:
            from pyiceberg.table import StaticTable

            catalog = open_catalog(self.config, reference.catalog)
            known = self._commits.get(reference)
            properties = dict(known.properties) if known else catalog.properties
            return self._read(reference, StaticTable.from_metadata(metadata_location, properties))

        return await self._in_thread(reference, look)

    def _read(self, reference: IcebergRef, table: Table) -> Commit:
        from hybridproxy.iceberg.manifests import CommitReader

        return self._readers.setdefault(reference, CommitReader()).read(table)

    async def _in_thread(self, reference: IcebergRef, work: Callable[[], _T]) -> _T:
        """A daemon thread, since a call to storage that is down must not hold up the exit."""
        failure = f"Iceberg table {reference.table} in catalog {reference.catalog} cannot be read"
        if reference in self._stuck and self._stuck[reference].is_alive():
            raise IcebergError(f"{failure}: no answer")
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        results: list[_T] = []
        errors: list[Exception] = []

        def run() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)
            with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
                loop.call_soon_threadsafe(done.set)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            await asyncio.wait_for(done.wait(), _PATIENCE_SECONDS)
        except TimeoutError:
            self._stuck[reference] = thread
            raise IcebergError(f"{failure}: no answer") from None
        if errors:
            properties = self.config.catalogs.get(reference.catalog, {})
            raise IcebergError(f"{failure}: {without_secrets(errors[0], properties)}")
        return results[0]


def without_secrets(error: Exception | str, properties: Mapping[str, str]) -> str:
    """The first line of a catalog's or a storage's error. `properties` are the catalog's."""
    text = (str(error).splitlines() or [type(error).__name__])[0]
    for key, value in properties.items():
        if value and _SECRET_KEY.search(key):
            text = text.replace(value, "[HIDDEN]")
    return re.sub(r"(://[^/:@\s]*):[^@\s]*@", r"\1:[HIDDEN]@", text)[:400]
