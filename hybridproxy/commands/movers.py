"""What the commands that move or delete rows have in common."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from hybridproxy.config.fragments import parse_table_name
from hybridproxy.config.load import load
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.mover.terminal import Terminal
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import located

T = TypeVar("T")


def run_mover(
    path: Path,
    table: str,
    work: Callable[..., Awaitable[T]],
    *arguments: object,
    needs_entry: bool = True,
    **options: bool,
) -> tuple[TableName, T]:
    """Calls `work(deployment, name, *arguments, progress, **options)`."""
    config = load(path)
    name = None if needs_entry else parse_table_name(table)
    name = name or config.find_table(table)

    async def run() -> T:
        with Terminal() as progress:
            async with Deployment(config) as deployment:
                return await work(deployment, name, *arguments, progress, **options)

    try:
        return name, asyncio.run(run())
    except HybridError as error:
        raise HybridError(located(error, path, config)) from None
