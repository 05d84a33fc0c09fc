"""Have ClickHouse judge the expressions of a draft: watermarks, predicates and derived columns."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from hybridproxy.clickhouse.capabilities import capabilities_of
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief, is_denied
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.sql.lexer import tokens_of
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.types import Type, parse_type
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.predicates import pin_times, subjects
from hybridproxy.tables.sources import describe
from hybridproxy.tables.validate.coverage import check_coverage
from hybridproxy.tables.watermarks import Watermark


@dataclass(frozen=True)
class Expressions:
    """Each method takes a draft that has its columns."""

    clickhouse: ClickHouse
    first: str  # reads the first segment, after FROM

    async def type_watermarks(self, draft: Definition, values: Mapping[str, str]) -> Definition:
        """Each watermark takes the type of what it is compared with."""
        zone = (await capabilities_of(self.clickhouse)).timezone
        types = {column.name: parse_type(column.type) for column in draft.columns}
        segments, compared = [], {}
        for index, segment in enumerate(draft.segments):
            keys: tuple[str | int, ...] = "segments", index, "where"
            try:
                segments.append(segment.but(where=pin_times(segment.where, types, zone)))
            except ValueError as error:
                raise TableError(draft.name, f"{error}.", *keys) from None
            for name, subject in subjects(segment.where).items():
                if name not in compared:
                    compared[name] = await self._type_of(draft, subject, *keys), subject
        watermarks = {}
        for name, text in values.items():
            kind, subject = compared.get(name, (None, ""))
            try:
                watermarks[name] = Watermark.of(text, kind, zone, subject)
            except ValueError as error:
                raise TableError(draft.name, f"{name}: {error}.", "watermarks", name) from None
        return draft.but(timezone=zone, segments=tuple(segments), watermarks=watermarks)

    async def check_predicates(self, draft: Definition) -> None:
        for index, predicate in enumerate(draft.predicates().values()):
            await self._type_of(draft, f"if({predicate}, 1, 0)", "segments", index, "where")
        try:
            await check_coverage(self.clickhouse, draft, self.first)
        except ClickHouseError as error:
            if is_denied(error):
                raise
            raise TableError(
                draft.name, f"a predicate fails: {brief(error)}.", "segments"
            ) from None

    async def find_derived(self, draft: Definition) -> dict[str, str]:
        """The declared ones, and each computed column that is sure to equal its expression."""
        for name, expression in draft.declared.items():
            if all(column.name != name for column in draft.columns):
                raise TableError(draft.name, f"there is no column {name}.", "derived", name)
            await self._type_of(draft, f"{identifier(name)} = ({expression})", "derived", name)
        found = {}
        for column in draft.columns:
            expression = column.default_expression
            if column.hidden and await self._is_deterministic(expression):
                try:
                    kind = await self._type_of(draft, expression)
                except TableError:
                    continue  # it reads an EPHEMERAL column
                if kind.core == parse_type(column.type).core:
                    found[column.name] = expression
        for name, expression in draft.declared.items():
            if await self._holds_in_first_rows(name, expression):
                found[name] = expression
        return found

    async def _holds_in_first_rows(self, name: str, expression: str) -> bool:
        """A wrong `derived` would prune rows that a query wants. `check` tests every row."""
        column = identifier(name)
        differs = f"NOT ifNull({column} = ({expression}), isNull({column}))"
        sample = f"SELECT {differs} AS _hp_differs FROM {self.first} LIMIT 1000000"
        return not await self.clickhouse.value(
            f"SELECT countIf(_hp_differs) FROM ({sample})", QUIET
        )

    async def _is_deterministic(self, expression: str) -> bool:
        pairs = itertools.pairwise(tokens_of(expression))
        called = {one.text for one, other in pairs if one.kind == "word" and other.key == "("}
        called -= {"AND", "OR", "NOT", "IN"}
        listed = ", ".join(map(literal, ["", *called]))
        query = f"SELECT count() FROM system.functions WHERE name IN ({listed}) AND deterministic"
        tells = (await capabilities_of(self.clickhouse)).tells_determinism
        return tells and bool(await self.clickhouse.value(query, QUIET) == len(called))

    async def _type_of(self, draft: Definition, expression: str, *keys: str | int) -> Type:
        try:
            columns, _ = await describe(self.clickhouse, f"(SELECT {expression} FROM {self.first})")
        except ClickHouseError as error:
            if is_denied(error):
                raise
            raise TableError(draft.name, f"ClickHouse refuses it: {brief(error)}.", *keys) from None
        return parse_type(columns[0].type)
