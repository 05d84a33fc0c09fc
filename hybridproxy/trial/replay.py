"""Run one query read-only, under the proxy's own account: directly, or through the router."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import re
import secrets
import time
from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from clickhouse_connect.driver.external import ExternalData

from hybridproxy.clickhouse import query_log
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, Code, error_name
from hybridproxy.clickhouse.servers import Server
from hybridproxy.clickhouse.settings import EXACT, QUIET, S3_RETRIES
from hybridproxy.errors import HybridError
from hybridproxy.router.attempts import AttemptLoop
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.retry import Failure
from hybridproxy.router.route import Attempt, ExternalTable
from hybridproxy.router.router import Router
from hybridproxy.router.session import Circumstances, RefusedError, Sending
from hybridproxy.router.side_queries import TextSideQueries, shapes_the_result
from hybridproxy.sql.quote import literal
from hybridproxy.trial.answers import Answer
from hybridproxy.trial.wording import FORMAT

TIMED_OUT = Code.TIMEOUT_EXCEEDED.name
_OWN_SETTINGS = {
    "readonly": "2",
    "cancel_http_readonly_queries_on_client_close": "1",
    "timeout_overflow_mode": "throw",
    "use_query_cache": "0",
    "skip_unavailable_shards": "0",
    "load_balancing": "in_order",  # both sides read the same replicas
    "s3_retry_attempts": S3_RETRIES,
    "http_write_exception_in_output_format": "0",
    "log_queries": "1",
}
# Logged settings that are about the transport, the log or the account, and not about the answer.
_NOT_REPLAYED = re.compile(
    r"(default_|output_|input_|framing_output_)?format|(out|in)put_format_.*|compression|dialect"
    r"|(log|send|http|query_cache|query_profiler|network)_.*|enable_http_compression|database"
    r"|add_http_cors_header|.*_for_(user|all_users)|priority|workload|profile|allow_ddl"
    r"|replace_running_query|allow_introspection_functions"
)
_LOG_SECONDS = 20
_PARQUET_BYTES = "ProfileEvents['ParquetPrefetcherReadBytes']"  # older servers lack it
_STORAGE_BYTES = (
    "greatest(ProfileEvents['ReadBufferFromS3Bytes'], ProfileEvents['ThreadpoolReaderReadBytes'])"
)
_LAKE_BYTES = (
    f"multiIf({_PARQUET_BYTES} > 0, {_PARQUET_BYTES}, "
    f"ProfileEvents['ParquetReadRowGroups'] > 0, {_STORAGE_BYTES}, 0)"
)


@dataclass(frozen=True)
class Query:
    text: str
    database: str
    settings: Mapping[str, str]
    # Further settings of the statement itself, which the router is not told of.
    unplanned_settings: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Result:
    tag: str  # the log_comment of its statements
    answer: Answer = field(default_factory=Answer)
    seconds: float = 0
    error: str = ""  # only its name, since ClickHouse's messages quote values
    refusal: str = ""  # the proxy's own words
    attempt: Attempt | None = None  # the router's last


@dataclass
class _Replica:
    url: str
    running: int = 0


class Replay:
    def __init__(self, server: ClickHouse, router: Router, limits: Mapping[str, str]) -> None:
        self.own_settings = {**_OWN_SETTINGS, **limits}
        self._server, self._router = server, router
        self._prefix, self._numbers = (
            f"hybridproxy trial {secrets.token_hex(8)} ",
            itertools.count(),
        )
        self._started_at = time.monotonic()

    async def directly(self, query: Query) -> Result:
        session = self._session(query)
        return await self._timed(session.result, session.fetch(query.text))

    async def through_the_router(self, query: Query) -> Result:
        session = self._session(query)
        loop: AttemptLoop[_Replica] = AttemptLoop(self._router, session.result.tag)
        result = await self._timed(session.result, loop.run(session, is_routed=True))
        result.attempt = loop.attempt
        return result

    def _session(self, query: Query) -> _Session:
        result = Result(f"{self._prefix}{next(self._numbers)}")
        settings = {n: each for n, each in query.settings.items() if not _NOT_REPLAYED.fullmatch(n)}
        settings |= {**self.own_settings, "log_comment": result.tag, "database": query.database}
        return _Session(self._server, query, settings, result)

    async def _timed(self, result: Result, work: Awaitable[None]) -> Result:
        started = time.perf_counter()
        try:
            async with asyncio.timeout(float(self.own_settings["max_execution_time"])):
                await work
        except TimeoutError:
            result.error = TIMED_OUT
        except ClickHouseError as error:
            result.error = error_name(str(error), error.code)
        except RefusedError as refused:
            result.error = refused.error.name
            if result.error == Code.NOT_IMPLEMENTED.name:  # the others may quote the statement
                result.refusal = refused.error.message
        result.seconds = time.perf_counter() - started
        return result

    async def lake_bytes(self) -> dict[str, int]:
        """By a result's tag. Empty if the query log does not tell in time."""
        since = f"now() - {time.monotonic() - self._started_at + 60:.0f}"
        with contextlib.suppress(HybridError, TimeoutError):
            async with asyncio.timeout(_LOG_SECONDS):
                await query_log.until_written(Server(self._server.url, 1, self._server))
                rows = await self._server.rows(
                    f"SELECT log_comment, sum({_LAKE_BYTES}) FROM system.query_log "
                    f"WHERE event_date >= toDate({since}) AND event_time >= {since} "
                    f"AND startsWith(log_comment, {literal(self._prefix)}) GROUP BY log_comment",
                    {**EXACT, **QUIET},
                )
                return dict(map(tuple, rows))
        return {}


@dataclass(frozen=True)
class _SideQueries(TextSideQueries):
    server: ClickHouse
    settings: Mapping[str, str]

    async def run(self, statement: str, limit: int) -> bytes:
        settings = {n: v for n, v in self.settings.items() if not shapes_the_result(n.encode())}
        body = bytearray()
        async with self.server.stream(statement, settings) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > limit:
                    raise OverflowError(f"the result is over {limit} bytes")
        return bytes(body)


@dataclass
class _Session:
    """The router's `Session`. Its client is `result`."""

    server: ClickHouse
    query: Query
    settings: Mapping[str, str]
    result: Result
    unplannable = ""

    def __post_init__(self) -> None:
        self.replicas = [_Replica(self.server.url)]

    def choose(self, failed: Collection[_Replica]) -> _Replica:
        return self.replicas[0]

    async def enter(self, replica: _Replica) -> None:
        """Every statement logs in by itself."""

    def request(self, replica: _Replica) -> QueryRequest:
        return QueryRequest(
            self.query.text,
            _SideQueries(self.server, self.settings),
            database=self.query.database,
            settings=self.settings,
            identity="trial",
            replica=replica.url,
            repeatable=True,
        )

    async def send(self, replica: _Replica, sending: Sending) -> Failure | None:
        attempt = sending.attempt
        text = attempt.statement or self.query.text
        fetching = asyncio.create_task(self.fetch(text, attempt.external_tables))
        try:
            if sending.confirm and not await sending.confirm():
                return Failure.UNCONFIRMED
            try:
                await fetching
            except ClickHouseError as error:
                if sending.withhold(error.code):
                    return None
                raise
        finally:
            fetching.cancel()
            await asyncio.gather(fetching, return_exceptions=True)
        return Failure.TOO_FEW_ROWS if self.result.answer.rows < attempt.min_rows else None

    async def fetch(self, text: str, tables: Sequence[ExternalTable] = ()) -> None:
        self.result.answer = answer = Answer()
        settings = {**self.settings, **self.query.unplanned_settings, "default_format": FORMAT}
        async with self.server.stream(text, settings, _as_files(tables)) as chunks:
            async for chunk in chunks:
                answer.add(chunk)

    def circumstances(self) -> Circumstances:
        return Circumstances(self.query.text, repeatable=True, responded=False, in_session=False)

    def has_failed(self) -> bool:
        return bool(self.result.error)

    def show_progress(self, rows_done: int, rows_total: int) -> None:
        """Only a statement that changes cold rows has any."""

    def finish(self) -> None:
        """Nothing is held back."""


def _as_files(tables: Sequence[ExternalTable]) -> ExternalData | None:
    if not tables:
        return None
    files = ExternalData()
    for name, structure, native in tables:
        files.add_file(file_name=name, data=native, fmt="Native", structure=structure)
    return files
