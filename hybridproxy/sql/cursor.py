"""A position in a list of tokens, and the small steps that every grammar rule takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from hybridproxy.sql.lexer import SqlError, Token, tokenize, unquote
from hybridproxy.sql.quote import identifier

T = TypeVar("T")


class Cursor:
    def __init__(self, text: str, start: int = 0, params: Mapping[str, str] | None = None) -> None:
        self.text = text
        self.params = params or {}
        self._tokens = tokenize(text, start)
        self._ahead: list[Token] = []
        self.token = next(self._tokens)
        self.end = start  # of the last token taken

    def peek(self, distance: int = 1) -> Token:
        while len(self._ahead) < distance:
            last = self._ahead[-1] if self._ahead else self.token
            self._ahead.append(next(self._tokens, last))
        return self._ahead[distance - 1]

    def take(self) -> Token:
        token = self.token
        if token.kind == "end":
            raise self.unexpected()
        self.end = token.end
        self.token = self._ahead.pop(0) if self._ahead else next(self._tokens)
        return token

    def at(self, key: str, *following: str) -> bool:
        return self.token.key == key and all(
            self.peek(distance).key == each for distance, each in enumerate(following, 1)
        )

    def accept(self, *keys: str) -> bool:
        if self.token.key != keys[0] or not self.at(*keys):
            return False
        for _ in keys:
            self.take()
        return True

    def accept_any(self, *keys: str) -> str:
        return self.take().key if self.token.key in keys else ""

    def expect(self, *keys: str) -> None:
        if not self.accept(*keys):
            raise self.unexpected()

    def unexpected(self) -> SqlError:
        return SqlError("syntax that is not understood", self.token.start)

    def separated(self, rule: Callable[[], T]) -> list[T]:
        found = [rule()]
        while self.accept(","):
            found.append(rule())
        return found

    def at_identifier(self) -> bool:
        return self.token.kind in ("word", "quoted") or (
            self.token.key == "{" and self.peek(3).text == "Identifier"
        )

    def identifier(self) -> str:
        if not self.at_identifier():
            raise self.unexpected()
        if not self.accept("{"):
            return unquote(self.take().text)
        name = self.take()
        self.expect(":", "IDENTIFIER", "}")
        if not self.params.get(name.text):
            raise SqlError("a parameter without a value", name.start)
        return self.params[name.text]

    def dotted(self) -> tuple[str, ...]:
        parts = [self.identifier()]
        while self.token.key == ".":
            mark = self.peek().key if self.peek().key in (":", "^") else ""
            if not (mark or self.peek().kind in ("word", "quoted") or self.at(".", "{")):
                break
            self.take()
            if mark:  # a typed path or a sub-object of JSON, named as ClickHouse names it
                self.take()
                parts.append(mark + identifier(self.identifier()))
            else:
                parts.append(self.identifier())
        return tuple(parts)

    def skip_until(self, *keys: str) -> str:
        """Pass over balanced text, up to one of the keys or a bracket that it did not open."""
        start, depth = self.token.start, 0
        while self.token.kind != "end":
            key = self.token.key
            if not depth and (key in keys or key in (")", "]", "}")):
                break
            if key in ("(", "[", "{"):
                depth += 1
            elif key in (")", "]", "}"):
                depth -= 1
            self.take()
        return self.text[start : max(start, self.end)]

    def skip_parentheses(self) -> None:
        self.expect("(")
        self.skip_until()
        self.expect(")")
