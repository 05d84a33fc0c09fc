"""From bytes to YAML nodes, however the file was saved."""

from __future__ import annotations

import json
import re
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import Node, ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from hybridproxy.errors import HybridError

QUOTE_IT = "Put the value in single quotes if it starts with one of { [ ` * & ! % @ or holds ': '."
_UNSPACED = re.compile(r"[ -]*[\w.]+:[^ \t]")
_LINE_END = re.compile(r"\r\n|\r|\n")


def decode(path: Path, data: bytes) -> tuple[str, str]:
    """The text and its encoding. YAML's rule for telling the encoding is JSON's."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding), encoding
    except UnicodeDecodeError as error:
        line = _line_at(error.object[: error.start].decode(error.encoding))
        raise HybridError(
            f"{path}:{line}: this line is not {error.encoding.upper()} text. "
            "Save the file as UTF-8."
        ) from None


def _line_at(text_before: str) -> int:
    return len(_LINE_END.split(text_before))


class _TabScanner(Scanner):
    """YAML allows tabs between tokens and on blank lines, but the library refuses them."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.reader.peek() == "\t":
            blanks = 1
            while self.reader.peek(blanks) in " \t":
                blanks += 1
            # A key may start here only if this is indentation, where a tab has no width.
            if self.allow_simple_key and self.reader.peek(blanks) not in "#\r\n\0":
                return
            self.reader.forward(blanks)
            super().scan_to_next_token()


def compose(path: Path, text: str) -> Node:
    yaml = YAML(typ="base", pure=True)
    yaml.Scanner = _TabScanner
    try:
        root: Node | None = yaml.compose(text)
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


def _syntax_fault(path: Path, text: str, error: MarkedYAMLError) -> str:
    """The message for a YAML error. It never quotes the line, which may hold a password."""
    mark = error.problem_mark
    if error.context_mark and re.search("quoted scalar|flow|simple key", error.context or ""):
        mark = error.context_mark  # where the thing that never ended began
    lines = _LINE_END.split(text)
    number = min(mark.line, len(lines) - 1)
    # `key:value` is text that runs on, so a mapping's first line fails only at its second.
    if "mapping values" in error.problem and _UNSPACED.match(lines[max(0, number - 1)]):
        number = max(0, number - 1)
    line = lines[number]
    if re.match(r" *\t", line) or "'\\t'" in error.problem:
        advice = "YAML does not allow a tab here. Use spaces."
    elif line.lstrip().startswith("```"):
        advice = "Remove the ``` lines, which came with the copied text."
    elif odd := re.search(r"[^\S \t]|\u200b|\ufeff", line):
        advice = f"Column {odd.start() + 1} holds a no-break or other odd space. Type a plain one."
    elif "single document" in (error.context or ""):
        advice = "The file must be one YAML document. Remove the ---."
    elif "quoted scalar" in (error.context or ""):
        advice = "Close the quote. A backslash needs single quotes."
    elif "simple key" in (error.context or "") or _UNSPACED.match(line):
        advice = "Write it as `key: value`, with a space after the colon."
    elif "${" in line:
        advice = "Inside { } or [ ], put quotes around '${NAME}'."
    else:
        advice = f"Check the indentation. {QUOTE_IT}"
    key = re.match(r"[\s-]*([\w.-]+):\s", line)
    problem = re.sub(r"(undefined alias|tag handle).*", r"\1", error.problem)
    where = f"{path}:{number + 1}: {key[1]}" if key else f"{path}:{number + 1}"
    return f"{where}: not valid YAML: {problem}.\n{advice}"
