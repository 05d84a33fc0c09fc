"""A locator: the counterpart of a skip index, for rows in the lake. `planner/terms.py` has more."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hybridproxy.model import Column, SkipIndex, Terms
from hybridproxy.planner.prune.domain import domain_of
from hybridproxy.planner.terms import BOUNDS, TERM_BITS, terms_of
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.types import Type, parse_type
from hybridproxy.tables.ddl.marks import Recipe
from hybridproxy.tables.derived.local_columns import named_in

RUN_ROWS = 8192  # a page of our Parquet files
_MAX_BOUNDS = 4
_PLAIN_TEXT_INDEX = re.compile(r"text\(tokenizer = '?splitByNonAlpha'?\)")
_EQUAL_AS_TEXT = ("String", "FixedString", "UUID", "IPv4", "IPv6")


@dataclass(frozen=True)
class Locator:
    name: str  # the index's
    expression: str
    terms: Terms
    bounds: tuple[Column, ...]  # by whose least and greatest values a run is found in the lake
    is_in_files: bool  # ClickHouse makes use of the Bloom filter that the files have for it

    @property
    def recipe(self) -> Recipe:
        names = tuple(column.name for column in self.bounds)
        return Recipe(
            kind="locator", name=self.name, keys=names, expression=self.expression, terms=self.terms
        )

    @property
    def settings(self) -> Mapping[str, str]:
        return dict.fromkeys(
            ["max_block_size", "input_format_parquet_max_block_size"], str(RUN_ROWS)
        )

    def select(self, origin: str, rows: str) -> str:
        """A run is one block of the reader. Any other grouping would be right too, but slower."""
        ends = ", ".join(_end(f, column) for column in self.bounds for f in ("min", "max"))
        runs = (
            f"SELECT {origin}, toUInt32(blockNumber()) AS _hp_run, "
            f"groupUniqArrayArray({terms_of(self.expression, self.terms)}) AS _hp_terms, "
            f"arrayStringConcat([{ends}], ',') AS _hp_ends {rows} "
            "GROUP BY _hp_path, _hp_whole, _hp_run"
        )
        return (
            f"SELECT _hp_path, _hp_whole, _hp_term, _hp_run, "
            f"if(_hp_term = {BOUNDS}, _hp_ends, '') AS _hp_bounds FROM ({runs}) "
            f"ARRAY JOIN arrayPushBack(_hp_terms, toUInt32({BOUNDS})) AS _hp_term"
        )

    def structure(self, columns: Sequence[Column]) -> str:
        return (
            "(_hp_path LowCardinality(String) CODEC(ZSTD(1)), _hp_whole UInt8 CODEC(ZSTD(1)), "
            "_hp_term UInt32 CODEC(Delta, T64('bit'), ZSTD(1)), "
            "_hp_run UInt32 CODEC(T64, ZSTD(1)), _hp_bounds String CODEC(ZSTD(1))) "
            "ENGINE = MergeTree PARTITION BY cityHash64(_hp_path) % 16 ORDER BY _hp_term "
            "SETTINGS min_bytes_for_wide_part = 0"
        )

    def is_part_of(self, other: Recipe) -> bool:
        return other == self.recipe

    def sample(self, rows: str) -> str:
        """A query of how many terms one run has. `rows` begins with FROM."""
        terms = terms_of(self.expression, self.terms)
        return f"SELECT uniqExactArray(t) FROM (SELECT {terms} AS t {rows} LIMIT {RUN_ROWS})"


def row_bytes(terms_in_a_run: int) -> float:
    """What a locator takes for each row, about. Sorted terms take the bits of their gaps."""
    bits = TERM_BITS - math.log2(max(terms_in_a_run, 1)) + 3
    return terms_in_a_run * bits / 8 / RUN_ROWS


def locators_of(
    indexes: Sequence[SkipIndex], columns: Sequence[Column], keys: Sequence[str]
) -> Iterator[Locator]:
    """`keys` are the expressions by which the lake's files are sorted and partitioned."""
    by_name = {column.name: column for column in columns if column.default_kind != "ALIAS"}
    names = dict.fromkeys(name for key in keys for name in sorted(named_in(key, columns)))
    bounds = [by_name[name] for name in names if name in by_name and _can_bound(by_name[name])]
    for index in indexes:
        kind = _type_of(index.expression, by_name)
        if bounds and kind and (terms := _terms_for(index.type, kind)):
            is_in_files = terms == "value" and kind.core.name == "String"
            is_in_files &= unquote(index.expression) in by_name
            yield Locator(
                index.name, index.expression, terms, tuple(bounds[:_MAX_BOUNDS]), is_in_files
            )


def _terms_for(index_type: str, kind: Type) -> Terms | None:
    if index_type.startswith("tokenbf_v1") or _PLAIN_TEXT_INDEX.fullmatch(index_type):
        return "tokens" if kind.core.name == "String" else None
    if not index_type.startswith("bloom_filter"):
        return None
    is_array = kind.core.name == "Array"
    value = kind.core.args[0].core if is_array else kind.core
    if value.name not in _EQUAL_AS_TEXT and not re.fullmatch(r"U?Int\d+", value.name):
        return None
    return "elements" if is_array else "value"


def _type_of(expression: str, columns: Mapping[str, Column]) -> Type | None:
    """Of a column, or of one under mapKeys, mapValues or lower. None for anything else."""
    words = [token.text for token in tokens_of(expression)]
    function = ""
    if len(words) == 4 and words[1] == "(":
        function, words = words[0], words[2:3]
    if len(words) != 1 or unquote(words[0]) not in columns:
        return None
    kind = parse_type(columns[unquote(words[0])].type)
    if function in ("mapKeys", "mapValues") and kind.core.name == "Map":
        return Type("Array", (kind.core.args[0 if function == "mapKeys" else 1],))
    return kind if not function or (function, kind.core.name) == ("lower", "String") else None


def _can_bound(column: Column) -> bool:
    return bool(domain_of(column.type)) and not parse_type(column.type).nullable


def _end(function: str, column: Column) -> str:
    """As text: a string in hexadecimal, and anything else as its ordinal."""
    value, kind = f"{function}({identifier(column.name)})", parse_type(column.type).core
    if kind.name == "String":
        return f"hex({value})"
    if kind.name == "DateTime64":
        return f"toString(reinterpretAsInt64({value}))"
    return f"toString({value})" if kind.is_integer else f"toString(toInt64({value}))"
