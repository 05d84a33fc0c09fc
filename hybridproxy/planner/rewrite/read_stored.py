"""Read the Iceberg table itself, which spares ClickHouse the analysis of the typed view.

An aggregation also groups by the stored values, and casts the few results instead of every row.

SELECT level AS p0, count() FROM cold WHERE level != 'info' GROUP BY p0
->  SELECT CAST(level, 'Enum8(...)') AS p0, count() FROM cold__source
    WHERE level != 'info' GROUP BY level

Groups of stored values are never coarser than the table's, and the merge query groups again.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hybridproxy.model import Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.operators import Branch, Expression, SegmentScan
from hybridproxy.planner.plan import NotApplicableError
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.casts import exactly, read_as
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.splice import Edits, Operator, Sql, concat, to_sql
from hybridproxy.sql.tree import Literal
from hybridproxy.sql.types import Type, parse_type

_SEES_THE_TYPE = re.compile(r"Type|[lL]owCardinality|byteSize|dumpColumn|RowBinary|formatRow")
_MATCHES = ("equals", "notEquals", "in", "notIn")


def read_stored(split: Split) -> None:
    if not split.may_pass_the_view:
        return
    for segment, branch in split.branches.items():
        if split.input.scan.snapshot(segment) is None or split.source_of(segment) != "lake":
            continue
        is_plain = segment.underlying and not (segment.late or segment.final or segment.distributed)
        if not is_plain or not isinstance(branch, Branch):
            continue
        try:
            split.branches[segment] = StoredColumns(split, segment).branch(branch)
        except NotApplicableError:
            continue
        split.reads.stored.add(segment)


def column_in_filter(split: Split, segment: Segment, name: str) -> str:
    """The column, for a condition that a later rule adds. Empty if the branch cannot read it."""
    if segment not in split.reads.stored:
        return f"{identifier(split.input.qualifier)}.{identifier(name)}"
    return StoredColumns(split, segment).compared(name) if name in segment.stored else ""


@dataclass(frozen=True)
class StoredColumns:
    """Writes a segment's expressions over the columns of its Iceberg table."""

    split: Split
    segment: Segment

    def branch(self, typed: Branch) -> Branch:
        """The same branch over the Iceberg table. Raises NotApplicableError if there is none."""
        exports, source = self.split.exports, self.split.input
        keys = {
            exports.columns[key].name: expr
            for key, expr in exports.exprs.items()
            if expr.kind != "aggregate"
        }

        def in_head(node: Operator) -> Sql:
            if not isinstance(node, Expression):
                return node
            is_key = any(node.expr is key for key in keys.values())
            return self._render(node, exported=True, is_key=is_key)

        def in_order(node: Operator) -> Sql:
            return self._render(node, exported=True) if isinstance(node, Expression) else node

        where = [self._condition(each) for each in typed.scan.where]
        rows = f"{self.segment.underlying[0].sql} AS {identifier(source.qualifier)}"
        is_grouped = self.split.aggregation and keys
        return replace(
            typed,
            head=to_sql(typed.head, in_head),
            scan=SegmentScan(rows, (), where),
            tail=self._group_by(keys) if is_grouped else to_sql(typed.tail, in_order),
        )

    def _group_by(self, keys: Mapping[str, ResolvedExpr]) -> Sql:
        grouped = [
            self._stored(key) if self._groups_as_stored(key) else identifier(name)
            for name, key in keys.items()
        ]
        top = self.split.top
        return concat(f" GROUP BY {', '.join(grouped)}", top.clauses if top else "")

    def compared(self, name: str) -> str:
        """The column's values, in a form by which files are still skipped."""
        kind, context = self._type(name), self.split.input.scan.context
        stored, sql = self.segment.stored[name], self._qualified(name)
        if stored == str(kind.plain) and not kind.core.is_float:
            return sql
        sql = read_as(sql, stored, str(kind), lake=True)
        if _has_zoneless_time(kind):
            return exactly(sql, str(kind), context.server_timezone)
        return sql

    def _exported(self, name: str, is_key: bool) -> str:
        """The column in the very type of the hot branch. Aggregates do not keep LowCardinality.

        A key is whatever a branch exports as it is, so also a column of a query without GROUP BY.
        """
        kind, sql = self._type(name), self.compared(name)
        if kind.is_time and not kind.zone:  # a CAST would keep its argument's zone
            return f"reinterpret({sql}, {literal(str(kind))})"
        encoded = [each.core for each in kind.walk() if each.name == "LowCardinality"]
        if _has_zoneless_time(kind) or any(each.name != "String" for each in encoded):
            raise NotApplicableError("expression", "only a view can give it this type")
        is_wrapped = any(each.plain != each for each in kind.walk())
        return f"CAST({sql}, {literal(str(kind))})" if is_wrapped and is_key else sql

    def _render(self, node: Expression, *, exported: bool, is_key: bool = False) -> Sql:
        """The expression over stored columns. If `exported`, they get the table's types."""
        source = self.split.input
        edits = source.edits if node.source is source.edits.source else Edits(node.source)

        def swap(part: ResolvedExpr) -> str | None:
            if part.path or (part.kind == "call" and _SEES_THE_TYPE.search(part.name)):
                raise NotApplicableError("expression", "it needs the view's own column")
            if is_key and self._is_plain_value_of_a_map(part):  # so the keys need no dictionary
                return str(self._render(replace(node, expr=part), exported=exported))
            if part.kind == "column":
                return self._exported(part.name, is_key) if exported else self.compared(part.name)
            if self._matches_members(part):
                return str(resolved.qualified(part, edits, source.qualifier))
            return None

        return resolved.render(node.expr, edits, swap)

    def _condition(self, condition: Sql) -> Expression:
        """The condition over stored columns, in a form by which files are still skipped."""
        if not isinstance(condition, Expression):
            raise NotApplicableError("expression", "a condition is not understood")
        sql, expr = self._render(condition, exported=False), condition.expr
        if expr.name == "equals" and expr.kind == "call":
            column, value = sorted(expr.args, key=lambda arg: not arg.traits & resolved.ROW)
            if self._is_uint64_stored_as_decimal(column) and not value.traits:
                constant = self._render(replace(condition, expr=value), exported=False)
                whole = concat("toDecimal128(accurateCastOrNull(", constant, ", 'UInt64'), 0)")
                sql = concat(self._stored(column), " = ", whole, " AND (", sql, ")")
        return replace(condition, sql=sql)

    def _matches_members(self, expr: ResolvedExpr) -> bool:
        """Whether it compares an Enum that is stored by name with names that it has."""
        if expr.kind != "call" or expr.name not in _MATCHES or len(expr.args) != 2:
            return False
        column, value = expr.args
        if not self._is_stored_as_text(column) or not (kind := self._type(column.name)).is_enum:
            return False
        members = {unquote(tokens_of(each)[0].text) for each in kind.parameters}
        is_list = value.name == "tuple" and expr.name.lower().endswith("in")
        values = value.args if is_list and value.args else [value]
        return all(
            isinstance(each.node, Literal)
            and each.node.kind == "string"
            and each.node.text.startswith("'")
            and unquote(each.node.text) in members
            for each in values
        )

    def _is_plain_value_of_a_map(self, expr: ResolvedExpr) -> bool:
        """Whether it is like attrs['zone'], with a value that has no LowCardinality."""
        if expr.kind != "call" or expr.name != "arrayElement" or len(expr.args) != 2:
            return False
        column, key = expr.args
        if column.kind != "column" or column.path or key.traits:
            return False
        kind = self._type(column.name)
        return kind.name == "Map" and all(t.name != "LowCardinality" for t in kind.args[1].walk())

    def _groups_as_stored(self, key: ResolvedExpr) -> bool:
        """Whether to group by the key's stored text.

        Two stored texts may be cast to one value, which will not do where a LIMIT needs whole
        groups.
        """
        if not self._is_stored_as_text(key):
            return False
        return not self.split.top or self._type(key.name).core.name == "String"

    def _is_stored_as_text(self, expr: ResolvedExpr) -> bool:
        is_column = expr.kind == "column" and not expr.path
        return is_column and self.segment.stored.get(expr.name) == "String"

    def _is_uint64_stored_as_decimal(self, expr: ResolvedExpr) -> bool:
        is_stored = expr.kind == "column" and self.segment.stored[expr.name] == "Decimal(20, 0)"
        return is_stored and self._type(expr.name).name == "UInt64"

    def _stored(self, column: ResolvedExpr) -> str:
        return self._qualified(column.name)

    def _qualified(self, name: str) -> str:
        return f"{identifier(self.split.input.qualifier)}.{identifier(name)}"

    def _type(self, name: str) -> Type:
        if name not in self.segment.stored:
            raise NotApplicableError("expression", f"{name} is more than a cast of what is stored")
        return parse_type(self.split.input.scan.column_type(name))


def _has_zoneless_time(kind: Type) -> bool:
    return any(each.is_time and not each.zone for each in kind.walk())
