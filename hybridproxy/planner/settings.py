"""The settings that change what a rewrite may do."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hybridproxy.model import Column
from hybridproxy.planner.plan import NotApplicable
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.quote import readable
from hybridproxy.sql.tree import Query, Select, walk

_OFF = frozenset({"", "0", "false", "{}", "[]", "default"})
# With another value than this, names or tables resolve in ways that the planner does not know.
_ASSUMED = {
    "enable_analyzer": True,
    "allow_experimental_analyzer": True,
    "enable_global_with_statement": True,
    "enable_scopes_for_with_statement": True,
    "additional_table_filters": False,
    "filter": False,
    "select": False,
    "order": False,
    "sort": False,
}
# These count rows at, or give names to, a stage that splitting would move.
_FORBID_SPLITTING = (
    "max_rows_to_group_by",
    "max_rows_to_sort",
    "max_rows_in_distinct",
    "exact_rows_before_limit",
    "rows_before_aggregation",
    "enable_named_columns_in_function_tuple",
    "distributed_group_by_no_merge",
)
# These would cut or extend a partial result that is fetched on its own.
_SHAPE_THE_RESULT = ("limit", "offset", "page", "extremes", "additional_result_filter")
_OF_THE_TRANSPORT = re.compile(r"(default_|output_)?format|compression|output_format_.*")
# In a subquery, these change neither constants nor names.
_HARMLESS_INSIDE = re.compile(
    r"(join_(use|algo)|optimize_|use_(?!client)|query_plan_|log_|max_(thr|mem|exec|block|bytes_bef)).*"
    r"|final"
)


# Every setting that planning looks at.
CONSULTED = (
    *_ASSUMED,
    *_FORBID_SPLITTING,
    *("dialect", "session_timezone", "max_query_size", "prefer_column_name_to_alias"),
    *("asterisk_include_alias_columns", "asterisk_include_materialized_columns"),
    *("aggregate_functions_null_for_empty", "count_distinct_implementation"),
    *("final", "limit", "offset", "additional_result_filter", "skip_unavailable_shards"),
    *("read_overflow_mode", "set_overflow_mode", "timeout_overflow_mode", "use_query_cache"),
    *("read_overflow_mode_leaf", "timeout_overflow_mode_leaf"),
    *("enable_positional_arguments", "join_default_strictness"),
)


class Settings:
    """The caller's settings, with the statement's own on top."""

    def __init__(self, callers: Mapping[str, str], query: Query) -> None:
        top = query.only_select()
        written = (top.settings if top else {}) | query.settings
        self._in_subqueries = {
            name: value
            for node in walk(query)
            if isinstance(node, Select) and node is not top
            for name, value in node.settings.items()
        }
        self._written = written
        self._values = {**callers, **{name: _plain(value) for name, value in written.items()}}
        asked = [
            f"{readable(name)} = {value}"
            for name, value in written.items()
            if name not in _SHAPE_THE_RESULT and not _OF_THE_TRANSPORT.fullmatch(name)
        ]
        # For side queries, so that they see what the statement will see.
        self.clause = f" SETTINGS {', '.join(asked)}" if asked else ""

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def get(self, name: str, default: str = "") -> str:
        return self._values.get(name, default)

    def on(self, name: str, default: bool = False) -> bool:
        return self._values[name].lower() not in _OFF if name in self._values else default

    def hides(self, column: Column) -> bool:
        """Whether `*` leaves the column out."""
        kind = column.default_kind.lower()
        return column.hidden and not self.on(f"asterisk_include_{kind}_columns")

    def doubt(self) -> NotApplicable | None:
        """Why nothing can be planned, if a setting changes how names or tables resolve."""
        unusual = [name for name, usual in _ASSUMED.items() if self.on(name, usual) != usual]
        unusual += [name for name in (*_ASSUMED, "database") if name in self._in_subqueries]
        if self.get("dialect", "clickhouse") != "clickhouse":
            unusual.append("dialect")
        if "database" in self._written:
            unusual.append("database")
        return NotApplicable("setting", f"{unusual[0]} is set") if unusual else None

    def misreads_names(self) -> str:
        """A setting under which a table cannot be given another name."""
        for name in ("additional_table_filters", "filter", "select", "order", "sort"):
            if self.on(name) or name in self._in_subqueries:
                return name
        if self.get("dialect", "clickhouse") != "clickhouse":
            return "dialect"
        return (
            "database" if "database" in self._written or "database" in self._in_subqueries else ""
        )

    def unclear(self) -> NotApplicable | None:
        """Why the settings in force are not known, if a subquery has one that matters.

        Read-only accounts have a subquery's SETTINGS ignored.
        """
        for name in self._in_subqueries:
            if not _HARMLESS_INSIDE.fullmatch(name):
                return NotApplicable("setting", f"{readable(name)} is set in a subquery")
        return None

    def against_splitting(self) -> NotApplicable | None:
        for name in _FORBID_SPLITTING:
            if self.on(name):
                return NotApplicable("setting", f"{name} is set")
        return self.unclear()

    def against_caching(self) -> str:
        if self._in_subqueries:
            return "a subquery has its own SETTINGS"
        for name, value in self._values.items():
            cuts = name.endswith("overflow_mode") and value != "throw"
            if cuts or (name in _SHAPE_THE_RESULT and self.on(name)):
                return f"{readable(name)} is set"
        return ""


def _plain(value: str) -> str:
    return unquote(value) if value.startswith("'") else value
