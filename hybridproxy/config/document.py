"""The file as YAML: its text, its values exactly as typed, and the place of each."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from hybridproxy.errors import HybridError

Keys = Sequence[str | int]
Value = dict[str, "Value"] | list["Value"] | str | None

MAX_BYTES = 2**20
MAX_VALUES = 200_000  # aliases can make a short file stand for any number
_NULLS = ("", "~", "null", "Null", "NULL")
_MARKS = [
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]
_LINE_END = re.compile(r"\r\n|\r|\n")


def dotted(keys: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)[1:]


@dataclass(frozen=True)
class Document:
    path: Path
    text: str
    encoding: str
    mark: bytes  # the byte-order mark, if it has one
    root: Node

    @classmethod
    def read(cls, path: Path) -> Document:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except FileNotFoundError:
            raise HybridError(
                f"{path}: there is no such file.\n"
                "Name one with --config FILE, or write one with: hybridproxy init TABLE"
            ) from None
        except OSError as error:
            raise HybridError(f"{path}: cannot be read: {error.strerror}.") from None
        if len(data) > MAX_BYTES:
            raise HybridError(f"{path}: is larger than 1 MB. Is it the configuration file?")
        return cls.parse(path, data)

    @classmethod
    def parse(cls, path: Path, data: bytes) -> Document:
        mark, encoding = _encoding(data)
        try:
            text = data[len(mark) :].decode(encoding)
        except UnicodeDecodeError as error:
            line = _line_at(error.object[: error.start].decode(encoding))
            raise HybridError(
                f"{path}:{line}: this line is not {encoding.upper()} text. Save the file as UTF-8."
            ) from None
        return cls(path, text, encoding, mark, _compose(path, text))

    def values(self) -> Value:
        """Scalars stay text: to YAML alone `no` is false, and `010` is ten or eight."""
        budget = iter(range(MAX_VALUES))

        def convert(node: Node, keys: Keys) -> Value:
            if next(budget, None) is None:
                raise RecursionError
            if isinstance(node, MappingNode):
                entries = self._entries(node, keys)
                return {key: convert(value, [*keys, key]) for key, (_, value) in entries.items()}
            if isinstance(node, SequenceNode):
                return [convert(item, [*keys, index]) for index, item in enumerate(node.value)]
            return None if not node.style and node.value in _NULLS else str(node.value)

        try:
            return convert(self.root, [])
        except RecursionError:
            raise HybridError(f"{self.path}: its aliases (*name) expand without end.") from None

    def find(self, keys: Keys) -> tuple[Node, int, Keys]:
        """The deepest node on the way to `keys`, its key's line, and the keys that led to it."""
        node, line = self.root, self.root.start_mark.line
        found: list[str | int] = []
        for key in keys:
            if isinstance(node, MappingNode) and key in (entries := self._entries(node, found)):
                label, node = entries[str(key)]
            elif isinstance(node, SequenceNode) and key in range(len(node.value)):
                label = node = node.value[key]
            else:
                continue
            line = label.start_mark.line
            found.append(key)
        return node, line + 1, found

    def where(self, keys: Keys) -> str:
        return f"{self.path}:{self.find(keys)[1]}"

    def _entries(self, node: MappingNode, keys: Keys) -> dict[str, tuple[Node, Node]]:
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for label, value in node.value:
            place = f"{self.path}:{label.start_mark.line + 1}"
            if not isinstance(label, ScalarNode):
                raise HybridError(f"{place}: a key must be plain text. {_QUOTE_IT}")
            if label.value == "<<" and not label.style:
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(source, MappingNode):
                        raise HybridError(f"{place}: << takes a mapping, such as *defaults.")
                    merged = self._entries(source, keys) | merged
            elif label.value in own:
                first = own[label.value][0].start_mark.line + 1
                raise HybridError(
                    f"{place}: {dotted([*keys, label.value])}: this key is already on line "
                    f"{first}. Keep one of the two."
                )
            else:
                own[label.value] = (label, value)
        return merged | own


def _encoding(data: bytes) -> tuple[bytes, str]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return mark, encoding
    # A file starts with ASCII, so UTF-16 shows in the first two bytes.
    if data[1:2] == b"\0":
        return b"", "utf-16-le"
    return b"", "utf-16-be" if data[:1] == b"\0" else "utf-8"


def _line_at(text_before: str) -> int:
    return len(_LINE_END.split(text_before))


def _compose(path: Path, text: str) -> Node:
    try:
        root: Node | None = YAML(typ="base", pure=True).compose(text)
    except ReaderError as error:
        line = _line_at(text[: error.position])
        raise HybridError(
            f"{path}:{line}: holds the control character U+{error.character:04X}. Remove it."
        ) from None
    except MarkedYAMLError as error:
        raise HybridError(_syntax_fault(path, text, error)) from None
    except RecursionError:
        raise HybridError(f"{path}: is nested too deeply to be a configuration.") from None
    if root is None or (isinstance(root, ScalarNode) and not root.value):
        raise HybridError(f"{path}: the file is empty. Write one with: hybridproxy init TABLE")
    return root


_QUOTE_IT = "Put the value in single quotes if it starts with one of { [ ` * & ! % @ or holds ': '."


def _syntax_fault(path: Path, text: str, error: MarkedYAMLError) -> str:
    """Never quotes the line, which may hold a password."""
    mark = error.problem_mark
    if error.context_mark and re.search("quoted scalar|flow|simple key", error.context or ""):
        mark = error.context_mark  # where the thing that never ended began
    lines = _LINE_END.split(text)
    number = min(mark.line, len(lines) - 1)
    line = lines[number]
    if re.match(r" *\t", line) or "'\\t'" in error.problem:
        advice = "YAML does not allow a tab here. Use spaces."
    elif "single document" in (error.context or ""):
        advice = "The file must be one YAML document. Remove the ---."
    elif "quoted scalar" in (error.context or ""):
        advice = "Close the quote. A backslash needs single quotes."
    elif "simple key" in (error.context or ""):
        advice = "Write it as `key: value`, with a space after the colon."
    elif "${" in line:
        advice = "Inside { } or [ ], put quotes around '${NAME}'."
    else:
        advice = f"Check the indentation. {_QUOTE_IT}"
    key = re.match(r"[\s-]*([\w.-]+):\s", line)
    problem = re.sub(r"(undefined alias|tag handle).*", r"\1", error.problem)
    return (
        f"{path}:{number + 1}: {f'{key[1]}: ' if key else ''}not valid YAML: {problem}.\n{advice}"
    )
