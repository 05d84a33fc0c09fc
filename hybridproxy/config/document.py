"""The file as YAML: its text, its values exactly as typed, and the place of each."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from hybridproxy.config.syntax import QUOTE_IT, compose, decode
from hybridproxy.errors import HybridError

Keys = Sequence[str | int]
Entries = dict[str, tuple[Node, Node]]  # the key's node and the value's
Value = dict[str, "Value"] | list["Value"] | str | None

MAX_BYTES = 2**20
MAX_VALUES = 200_000  # aliases can make a short file stand for any number
_NULLS = ("", "~", "null", "Null", "NULL")


def dotted(keys: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)[1:]


@dataclass(frozen=True)
class Document:
    path: Path
    text: str
    encoding: str
    root: Node
    _merged: dict[int, Entries] = field(default_factory=dict)  # by the mapping's id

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
        text, encoding = decode(path, data)
        return cls(path, text, encoding, compose(path, text))

    def values(self) -> Value:
        """The file's values, with scalars as text: to YAML `no` is false, and `010` may be 8."""
        budget = iter(range(MAX_VALUES))

        def convert(node: Node, keys: Keys) -> Value:
            if next(budget, None) is None:
                raise RecursionError
            if isinstance(node, MappingNode):
                entries = self._entries(node, keys)
                return {key: convert(value, [*keys, key]) for key, (_, value) in entries.items()}
            if isinstance(node, SequenceNode):
                return [convert(item, [*keys, index]) for index, item in enumerate(node.value)]
            assert isinstance(node, ScalarNode)
            # YAML takes these for a tag and an anchor, and would silently drop them.
            typed = self.text[node.start_mark.index : node.end_mark.index]
            if re.match(r"!(?!!)|&\S*$", typed):
                place = f"{self.path}:{node.start_mark.line + 1}"
                raise HybridError(f"{place}: {dotted(keys)}: {QUOTE_IT}")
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

    def _entries(self, node: MappingNode, keys: Keys) -> Entries:
        if id(node) in self._merged:
            return self._merged[id(node)]
        own: Entries = {}
        merged: Entries = {}
        for label, value in node.value:
            place = f"{self.path}:{label.start_mark.line + 1}"
            if not isinstance(label, ScalarNode):
                raise HybridError(f"{place}: a key must be plain text. {QUOTE_IT}")
            if label.value == "<<" and not label.style:
                sources = value.value if isinstance(value, SequenceNode) else [value]
                for source in sources:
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
        return self._merged.setdefault(id(node), merged | own)
