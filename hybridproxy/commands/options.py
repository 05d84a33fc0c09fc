"""What several commands share."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import click

from hybridproxy.config.schema import Config
from hybridproxy.model import TableName

T = TypeVar("T")

config_option = click.option(
    "--config",
    "-c",
    "config_path",
    type=click.Path(path_type=Path),
    default="hybrid.yaml",
    envvar="HYBRIDPROXY_CONFIG",
    show_default=True,
    show_envvar=True,
    metavar="FILE",
    help="The configuration file.",
)


async def each_table(config: Config, work: Callable[[TableName], Awaitable[T]]) -> list[T]:
    """A few at a time, with the results in the file's order."""
    places = asyncio.Semaphore(4)

    async def one(name: TableName) -> T:
        async with places:
            return await work(name)

    return await asyncio.gather(*map(one, config.hybrid_tables))
