"""`hybridproxy check`."""

from __future__ import annotations

import asyncio
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from hybridproxy.commands.options import config_option, each_table
from hybridproxy.config.load import load
from hybridproxy.config.schema import Config
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import located, ready_to_paste
from hybridproxy.tables.publish.desired import DesiredState
from hybridproxy.tables.validate.check import CheckResult, check_table, hold_on
from hybridproxy.tables.validate.secrets import secret_warnings

if TYPE_CHECKING:
    from hybridproxy.mover.preflight.check import MoveChecks


class _TableReport(NamedTuple):
    problems: list[str]
    warnings: list[str]
    description: str = ""


@click.command()
@config_option
def command(config_path: Path) -> None:
    """Validate the file and the sources that it names. Nothing is published or changed.

    To try the lake's storage, it writes one small file there, and deletes it again.
    """
    config = load(config_path)
    reports = asyncio.run(_check(config_path, config))
    # Several tables may have the same problem, which is said once.
    problems = dict.fromkeys(text for report in reports for text in report.problems)
    warnings = dict.fromkeys(text for report in reports for text in report.warnings)
    lines = [report.description for report in reports if report.description]
    for text in (*problems, *(f"Warning: {warning}" for warning in warnings)):
        click.echo(ready_to_paste(text, config_path), err=True)
    for text in lines:
        click.echo(text)
    if problems:
        sys.exit(1)
    click.echo(f"{config_path} is good.")


async def _check(path: Path, config: Config) -> list[_TableReport]:
    """Check each table of the file."""

    @functools.cache
    def move_checks() -> MoveChecks:
        from hybridproxy.mover.preflight.check import MoveChecks  # slow to import

        return MoveChecks(deployment)

    async def check(name: TableName) -> _TableReport:
        table = config.hybrid_tables[name]
        problems: list[str] = []
        warnings: list[str] = []
        try:
            found = await check_table(deployment, name)
            if any(segment.iceberg for segment in table.segments):
                problems, warnings = await move_checks().check(name, found)
            warnings += await secret_warnings(deployment.clickhouse, config, name)
        except HybridError as error:
            return _TableReport([located(error, path, config)], [])
        published, desired = await deployment.read(name), DesiredState(name, table, path)
        if published and (hold := await hold_on(deployment, desired, published)):
            warnings.append(located(hold, path, config))
        return _TableReport(problems, found.warnings + warnings, "\n".join(_lines(found)))

    async with Deployment(config) as deployment:
        await deployment.survey_listed()
        return await each_table(config, check)


def _lines(found: CheckResult) -> Iterator[str]:
    definition, predicates = found.definition, found.definition.predicates()
    yield f"{definition.name}: {len(definition.columns)} columns"
    for name, watermark in definition.watermarks.items():
        yield f"  {name} = {watermark.value} ({f'{watermark.type} {watermark.zone}'.strip()})"
    for name, expression in definition.derived.items():
        yield f"  {name} is derived from {expression}"
    for segment in definition.segments:
        yield f"  {segment.name}: {segment.label} where {predicates[segment.name]}"
        stored = {column.name: column.type for column in found.sources[segment.name].columns}
        if not stored:
            yield "    does not exist yet; the first move creates it"
            continue
        for column in definition.columns:
            if column.default_kind == "ALIAS" or stored.get(column.name) == column.type:
                continue
            if column.name in stored:
                yield f"    {column.name}: {stored[column.name]} is read as {column.type}"
            else:
                default = column.default_expression or "its type's default"
                yield f"    {column.name}: absent, reads as {default}"
