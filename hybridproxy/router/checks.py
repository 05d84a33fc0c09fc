"""Ask ClickHouse what must be known before a statement that changes something is sent."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hybridproxy.clickhouse.errors import NOT_AUTHENTICATED, ClickHouseError, Code, brief
from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner.plan import Plan, QueryError
from hybridproxy.router.probe_runner import ProbeRunner
from hybridproxy.router.request import QueryRequest
from hybridproxy.sql.quote import literal
from hybridproxy.sql.statements import classify, read_statement, without_data

_SYNTAX_MESSAGE = re.compile(r"DB::Exception: (.*?): In scope SELECT empty\(", re.DOTALL)


def is_plain_insert(request: QueryRequest, tables: Mapping[TableName, HybridTable]) -> bool:
    """Whether it only brings rows to a real table. The busiest path needs no side query."""
    if classify(request.text) != "insert":
        return False
    target = read_statement(request.text, request.parameters).table
    if not target:
        return False
    name = target.parts[-1]
    for table in tables.values():
        is_view = name == table.name.name and not table.in_place
        if is_view or name.startswith(f"{table.name.name}__"):
            return False
    head = without_data(request.text, request.parameters).upper()
    return "SELECT" not in head and "PARALLEL" not in head


async def checked(plan: Plan, text: str, runner: ProbeRunner) -> Plan:
    """The plan, or a refusal in its place."""
    error = await syntax_error(text, runner) if plan.unparsed else await _failed_check(plan, runner)
    return Plan("view", error=error, reads=False) if error else plan


async def _failed_check(plan: Plan, runner: ProbeRunner) -> QueryError | None:
    for check in plan.checks:
        try:
            if await runner.rows(check.question) != [[0]]:
                return check.error
        except ClickHouseError as error:
            if error.code in NOT_AUTHENTICATED:
                raise
            return check.if_it_fails(brief(error))
    return None


async def syntax_error(text: str, runner: ProbeRunner) -> QueryError | None:
    """ClickHouse's own words for a typo say more than ours. This only parses the text."""
    try:
        await runner.rows(f"SELECT empty(formatQuery({literal(text)}))")
    except ClickHouseError as error:
        if error.code == Code.SYNTAX_ERROR and (found := _SYNTAX_MESSAGE.search(str(error))):
            return QueryError("SYNTAX_ERROR", found[1])
    return None
