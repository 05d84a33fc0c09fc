"""What the router needs of a front end to ask ClickHouse something as the caller."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from hybridproxy.clickhouse.client import ClickHouse, json_rows
from hybridproxy.planner.probes import Rows

_MAX_ANSWER = 2**16
# These would cut a side query's result, add to it, or change its encoding.
_SHAPE_THE_RESULT = frozenset(
    b"default_format format input_format output_format framing_output_format compression "
    b"limit offset page select order sort filter extremes additional_result_filter "
    b"max_result_rows max_result_bytes result_overflow_mode use_query_cache".split()
)


def shapes_the_result(setting: bytes) -> bool:
    """Whether a setting of the caller's must be kept from side queries."""
    return setting in _SHAPE_THE_RESULT or setting.startswith(b"output_format_native_")


class SideQueries(Protocol):
    """Runs the router's own statements on the request's replica, as the caller.

    They have the caller's credentials, roles, database, session, settings and parameters. Each
    raises ClickHouseError, UnreachableError, or OverflowError for a result of over `limit` bytes.
    """

    @property
    def block_format(self) -> str:
        """Names the encoding that `blocks` gives. Results in different ones are kept apart."""

    async def rows(self, query: str, limit: int) -> Rows:
        """The result's values, as JSON would have them."""

    async def is_granted(self, grants: str) -> bool:
        """What CHECK GRANT says. A request that is read-only lacks the rights to change things."""

    async def blocks(self, query: str, settings: str, limit: int) -> bytes:
        """The result as an `ExternalTable` holds it. Several of these may be joined into one."""


class TextSideQueries(abc.ABC):
    """Side queries by a way that heeds FORMAT, and gives the result's bytes."""

    block_format = "Native"

    @abc.abstractmethod
    async def run(self, statement: str, limit: int) -> bytes: ...

    async def rows(self, query: str, limit: int) -> Rows:
        body = await self.run(f"{query} FORMAT JSONCompactEachRow", limit)
        with contextlib.suppress(ValueError):
            return json_rows(body)
        return []

    async def is_granted(self, grants: str) -> bool:
        return (await self.run(f"CHECK GRANT {grants}", _MAX_ANSWER)).strip() == b"1"

    async def blocks(self, query: str, settings: str, limit: int) -> bytes:
        return await self.run(f"{query}{settings} FORMAT Native", limit)


@dataclass(frozen=True)
class OwnSideQueries(TextSideQueries):
    """For a query that is planned as the proxy's own account."""

    server: ClickHouse
    settings: Mapping[str, str] = field(default_factory=dict)

    async def run(self, statement: str, limit: int) -> bytes:
        return await self.server.execute(statement, self.settings)
