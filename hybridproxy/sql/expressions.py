"""The grammar of expressions, with ClickHouse's own operator precedence."""

from __future__ import annotations

from hybridproxy.sql.cursor import Cursor
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.tree import (
    Alias,
    Call,
    Lambda,
    Literal,
    Name,
    Node,
    Parameter,
    Parens,
    Query,
    Sort,
    Star,
    Subquery,
)

MAX_DEPTH = 100

LAMBDA, TERNARY, OR, AND, NOT, IS, BETWEEN, COMPARE, CONCAT, SUM, PRODUCT, NEGATE, ACCESS = range(
    13
)
_BINARY = {
    "OR": (OR, "or"),
    "AND": (AND, "and"),
    "<=>": (COMPARE, "isNotDistinctFrom"),
    "=": (COMPARE, "equals"),
    "==": (COMPARE, "equals"),
    "!=": (COMPARE, "notEquals"),
    "<>": (COMPARE, "notEquals"),
    "<": (COMPARE, "less"),
    "<=": (COMPARE, "lessOrEquals"),
    ">": (COMPARE, "greater"),
    ">=": (COMPARE, "greaterOrEquals"),
    "LIKE": (COMPARE, "like"),
    "ILIKE": (COMPARE, "ilike"),
    "REGEXP": (COMPARE, "match"),
    "IN": (COMPARE, "in"),
    "BETWEEN": (BETWEEN, "between"),
    "||": (CONCAT, "concat"),
    "+": (SUM, "plus"),
    "-": (SUM, "minus"),
    "*": (PRODUCT, "multiply"),
    "/": (PRODUCT, "divide"),
    "%": (PRODUCT, "modulo"),
    "MOD": (PRODUCT, "modulo"),
    "DIV": (PRODUCT, "intDiv"),
}
_NEGATED = {"IN": "notIn", "LIKE": "notLike", "ILIKE": "notILike", "BETWEEN": "notBetween"}
_QUANTIFIED = {("equals", "ANY", True): "in", ("notEquals", "ALL", True): "notIn"}
_POSTFIX_LEVELS = {"->": LAMBDA, "?": TERNARY, "IS": IS, "[": ACCESS, ".": ACCESS, "::": ACCESS}
_NOT_AN_ALIAS = frozenset(
    {"ALL", "AND", "ANTI", "ANY", "ARRAY", "AS", "ASOF", "BETWEEN", "CROSS", "EXCEPT", "FETCH"}
    | {"FINAL", "FORMAT", "FROM", "FULL", "GLOBAL", "GROUP", "HAVING", "ILIKE", "INNER"}
    | {"INTO", "JOIN", "LEFT", "LIKE", "LIMIT", "LOCAL", "NATURAL", "NOT", "OFFSET", "ON", "ONLY"}
    | {"ORDER", "PARALLEL", "PASTE", "PREWHERE", "QUALIFY", "RIGHT", "SAMPLE", "SELECT", "SEMI"}
    | {"SETTINGS", "STREAM", "UNION", "USING", "WHERE", "WINDOW", "WITH", "INTERSECT"}
)
_UNIT_NAMES = "NANOSECOND MICROSECOND MILLISECOND SECOND MINUTE HOUR DAY WEEK MONTH QUARTER YEAR"
_UNITS = frozenset(f"{unit}{plural}" for unit in _UNIT_NAMES.split() for plural in ("", "S"))
_TAKES_A_UNIT = frozenset(
    f"{prefix}{joint}{verb}"
    for prefix in ("DATE", "TIMESTAMP")
    for joint in ("", "_")
    for verb in ("ADD", "SUB", "DIFF")
)
# Functions whose arguments may be set apart by words, as in SUBSTRING(s FROM 2 FOR 3).
_WORDY = frozenset({"SUBSTRING", "TRIM", "EXTRACT", "OVERLAY", "OVERLAYUTF8"})


class ExpressionParser(Cursor):
    _depth = 0

    def query(self) -> Query:
        raise NotImplementedError

    def descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise SqlError(f"more than {MAX_DEPTH} levels of nesting", self.token.start)

    def aliased(self, implicit: bool = False) -> Node:
        value = self.expression()
        name = self.alias(implicit)
        return Alias(value.start, self.end, value, name) if name else value

    def alias(self, implicit: bool) -> str:
        bare = implicit and self.at_identifier() and self.token.key not in _NOT_AN_ALIAS
        return self.identifier() if bare or self.accept("AS") else ""

    def expression(self, floor: int = LAMBDA) -> Node:
        """Read an expression whose operators bind at least as tightly as `floor`."""
        depth = self._depth
        self.descend()
        left = self._operand()
        while (longer := self._operator(left, floor)) is not None:
            if longer is not left:
                self.descend()
            left = longer
        self._depth = depth
        return left

    def _operator_call(self, start: int, name: str, *args: Node, detail: str = "") -> Call:
        return Call(start, self.end, name, list(args), operator=True, detail=detail)

    def _operator(self, left: Node, floor: int) -> Node | None:
        """Read an operator after `left`, and its operands. None if none binds as `floor` needs."""
        key, skip = self.token.key, 0
        if self.at("IN", "PARTITION"):  # a clause of ALTER
            return None
        is_global = key == "GLOBAL" and (self.at(key, "IN") or self.at(key, "NOT", "IN"))
        if is_global:
            key, skip = self.peek().key, 1
        negated = key == "NOT" and self.peek(skip + 1).key in _NEGATED
        if negated:
            key, skip = self.peek(skip + 1).key, skip + 1
        if key not in _BINARY:
            return self._postfix(left) if _POSTFIX_LEVELS.get(key, -1) >= floor else None
        level, name = _BINARY[key]
        if level < floor:
            return None
        first = self.take()
        for _ in range(skip):
            self.take()
        if level == COMPARE and (self.at("ANY", "(") or self.at("ALL", "(")):
            quantifier = self.take().key
            over_rows = self.peek().key in ("SELECT", "WITH")
            name = _QUANTIFIED.get((name, quantifier, over_rows), f"{name}Of{quantifier}")
        keyword = (first.start, self.end)
        operands = [self.expression(level + 1)]
        if key == "BETWEEN":
            self.expect("AND")
            operands.append(self.expression(level + 1))
        if (
            level in (AND, OR, CONCAT)
            and isinstance(left, Call)
            and left.operator
            and left.name == name
        ):
            left.args += operands
            left.end = self.end
            return left
        call = self._operator_call(left.start, _NEGATED[key] if negated else name, left, *operands)
        if call.name in ("in", "notIn") and not is_global:
            call.keyword = keyword
        return call

    def _postfix(self, left: Node) -> Node:
        start, key = left.start, self.take().key
        if key == "->":
            names = left.args if isinstance(left, Call) else left.children() or [left]
            parameters = tuple(name.parts[0] for name in names if isinstance(name, Name))
            body = self.expression()
            return Lambda(start, self.end, body, parameters)
        if key == "?":
            then = self.expression()
            self.expect(":")
            return self._operator_call(start, "if", left, then, self.expression(TERNARY))
        if key == "IS":
            no = "Not" if self.accept("NOT") else ""
            if self.accept("DISTINCT", "FROM"):
                return self._operator_call(
                    start, f"is{no}DistinctFrom", left, self.expression(IS + 1)
                )
            if truth := self.accept_any("TRUE", "FALSE", "UNKNOWN"):
                return self._operator_call(start, "isTruth", left, detail=no + truth)
            self.expect("NULL")
            return self._operator_call(start, f"is{no}Null", left)
        if key == "[":
            index = self.aliased()
            self.expect("]")
            return self._operator_call(start, "arrayElement", left, index)
        if key == ".":
            if self.token.kind not in ("number", "word", "quoted"):
                raise self.unexpected()
            return self._operator_call(start, "tupleElement", left, detail=self.take().text)
        type_start = self.token.start
        self.identifier()
        if self.at("("):
            self.skip_parentheses()
        return self._operator_call(start, "CAST", left, detail=self.text[type_start : self.end])

    def _operand(self) -> Node:
        token = self.token
        start, key = token.start, token.key
        if token.kind in ("number", "string", "list"):
            return Literal(start, token.end, token.kind, self.take().text)
        if token.kind == "word" and (special := self._keyword_operand()):
            return special
        if self.at_identifier():
            return self._named()
        self.take()
        if key == "(":
            return self._parenthesized(start)
        if key == "[":
            return self._operator_call(start, "array", *self._list("]"))
        if key in ("-", "+"):
            return self._operator_call(
                start, "negate" if key == "-" else "keep", self.expression(NEGATE)
            )
        if key == "*":
            return self._transformers(Star(start, self.end))
        if key == "." and self.token.kind == "number":
            return Literal(start, self.token.end, "number", "." + self.take().text)
        if key == "{":
            name = self.identifier()
            self.expect(":")
            kind = self.skip_until()
            self.expect("}")
            return Parameter(start, self.end, name, kind)
        raise SqlError("syntax that is not understood", start)

    def _keyword_operand(self) -> Node | None:
        start, key = self.token.start, self.token.key
        if key in ("NULL", "TRUE", "FALSE", "INF", "NAN") and self.peek().key != "(":
            kind = {"NULL": "null", "TRUE": "bool", "FALSE": "bool"}.get(key, "number")
            return Literal(start, self.token.end, kind, self.take().text)
        if self.accept("NOT"):
            operand = self.expression(NOT)
            # Servers differ on whether `NOT (a) = b` is `not(a) = b`, so it gets no meaning here.
            inner = operand
            while (
                isinstance(inner, Call) and inner.operator and inner.args and inner.name != "tuple"
            ):
                if inner.args[0].start != inner.start:
                    break
                inner = inner.args[0]
            unclear = inner is not operand and self.text[operand.start] == "("
            return self._operator_call(start, "unclearNot" if unclear else "not", operand)
        if key in ("DATE", "TIMESTAMP") and self.peek().kind == "string":
            self.take()
            return self._operator_call(
                start, "toDate" if key == "DATE" else "toDateTime", self._operand()
            )
        if key == "INTERVAL" and (self.peek().kind != "symbol" or self.peek().key in "(-{"):
            self.take()
            amount = self._operand() if self.token.kind == "string" else self.expression(SUM)
            unit = self.take().key if self.token.key in _UNITS else ""
            if not unit and not isinstance(amount, Literal):
                raise self.unexpected()
            return self._operator_call(start, "interval", amount, detail=unit)
        if self.accept("CASE"):
            subject = [] if self.at("WHEN") else [self.expression()]
            parts = list(subject)
            while self.accept_any("WHEN", "THEN", "ELSE"):
                parts.append(self.expression())
            self.expect("END")
            return self._operator_call(start, "caseOf" if subject else "multiIf", *parts)
        if self.at("EXISTS", "("):
            self.take()
            return self._operator_call(start, "exists", self._operand())
        if self.at("COLUMNS", "("):
            self.take()
            self.skip_parentheses()
            return self._transformers(Star(start, self.end, plain=False))
        return None

    def at_query(self) -> bool:
        return self.token.key in ("SELECT", "WITH", "FROM")

    def _parenthesized(self, start: int) -> Node:
        if self.at_query():
            query = self.query()
            self.expect(")")
            return Subquery(start, self.end, query)
        if self.accept(")"):
            return self._operator_call(start, "tuple")
        first = self.aliased()
        if self.accept(")"):
            return Parens(start, self.end, first)
        self.expect(",")
        return self._operator_call(start, "tuple", first, *self._list(")"))

    def _list(self, closer: str) -> list[Node]:
        items = []
        while not self.accept(closer):
            items.append(self.aliased())
            if not self.at(closer):
                self.expect(",")
        return items

    def _named(self) -> Node:
        start = self.token.start
        parts = self.dotted()
        if self.accept(".", "*"):
            return self._transformers(Star(start, self.end, parts))
        if len(parts) > 1 or not self.accept("("):
            return Name(start, self.end, parts)
        call = Call(start, start, parts[0], [])
        self._arguments(call)
        if self.accept("("):
            call.parameters, call.args = call.args, []
            self._arguments(call)
        if self.accept("RESPECT", "NULLS") or self.accept("IGNORE", "NULLS"):
            call.detail = "nulls"
        if self.accept("FILTER", "(", "WHERE"):
            call.filter = self.expression()
            self.expect(")")
        if self.accept("OVER"):
            call.window = self.window()
        call.end = self.end
        return call

    def _arguments(self, call: Call) -> None:
        name = call.name.upper()
        if self.at_query() and name not in _WORDY:
            query = self.query()
            call.args.append(Subquery(query.start, query.end, query))
        elif name == "CAST":
            call.args.append(self.expression())
            if self.accept("AS"):
                call.detail = self.skip_until(",")
                if self.at(","):  # it was an alias
                    raise self.unexpected()
            elif self.accept(","):
                call.args.append(self.aliased())
        elif name in _WORDY:
            self._wordy_arguments(call)
        else:
            if self.token.key in ("DISTINCT", "ALL") and self.peek().key not in (",", ")"):
                call.distinct = self.take().key == "DISTINCT"
            if name in _TAKES_A_UNIT and self.token.key in _UNITS and self.peek().key == ",":
                call.detail = self.take().key
                self.take()
            call.args = self._list(")")
            return
        self.expect(")")

    def _wordy_arguments(self, call: Call) -> None:
        words = []
        extracts = self.token.kind == "word" and self.peek().key == "FROM"
        if extracts and call.name.upper() == "EXTRACT":
            words.append(self.take().key)
        while not self.at(")"):
            word = self.accept_any(",", "FROM", "FOR", "PLACING", "BOTH", "LEADING", "TRAILING")
            words.append(word or "_")
            if not word:
                call.args.append(self.aliased())
        call.detail = " ".join(words)

    def _transformers(self, star: Star) -> Star:
        star.matcher_end = self.end
        if self.token.key in ("LIKE", "ILIKE"):
            raise self.unexpected()
        while self.token.key in ("APPLY", "EXCEPT", "REPLACE"):
            if self.at("EXCEPT", "SELECT") or self.at("EXCEPT", "(", "SELECT"):
                break
            self.take()
            self.accept("STRICT")
            star.plain = False
            star.inner += self._list(")") if self.accept("(") else [self.aliased()]
        star.end = self.end
        return star

    def window(self) -> list[Node]:
        """A window's name, or its definition's expressions. Frames hold constants only."""
        if not self.accept("("):
            self.identifier()
            return []
        found: list[Node] = []
        if self.token.key not in ("PARTITION", "ORDER", "ROWS", "RANGE", "GROUPS", ")"):
            self.identifier()
        if self.accept("PARTITION", "BY"):
            found += self.separated(self.aliased)
        if self.accept("ORDER", "BY"):
            found += self.separated(self.sort)
        self.skip_until()
        self.expect(")")
        return found

    def sort(self) -> Sort:
        value = self.aliased()
        descending = self.accept_any("ASC", "ASCENDING", "DESC", "DESCENDING").startswith("D")
        if self.accept("NULLS"):
            self.take()
        if self.accept("COLLATE"):
            self.take()
        fill: list[Node] | None = [] if self.accept("WITH", "FILL") else None
        while fill is not None and self.accept_any("FROM", "TO", "STEP", "STALENESS"):
            fill.append(self.expression())
        return Sort(value.start, self.end, value, descending, fill)
