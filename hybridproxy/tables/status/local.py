"""What `keep_local` keeps, for people."""

from __future__ import annotations

from collections.abc import Iterator

from rich.filesize import decimal

from hybridproxy.tables.status.model import TableStatus


def local_tables_of(table: TableStatus) -> Iterator[str]:
    if not (local := table.local):
        return
    net = (table.freed_bytes or 0) - local.bytes * local.replicas
    freed = f", so {decimal(net)} is freed net" if net > 0 else ""
    yield f"Kept locally: {decimal(local.bytes)} on each replica{freed}"
    if local.columns:
        yield f"Local columns: {', '.join(local.columns)}"
    if local.share_of_queries is not None:
        yield f"Of last week's queries, {local.share_of_queries:.0%} need no other column"
    if local.locators:
        yield f"Skip indexes with a locator: {', '.join(local.locators)}"
