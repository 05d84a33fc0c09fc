"""Change the configuration file, and keep the rest of it as the operator wrote it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import secrets
import textwrap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml.nodes import ScalarNode

from hybridproxy.config.document import Document, Keys, dotted
from hybridproxy.config.load import VARIABLE, validate
from hybridproxy.errors import HybridError


def set_watermark(path: Path, table: object, name: str, value: str) -> None:
    set_value(path, ["tables", str(table), "watermarks", name], value)


def set_value(path: Path, keys: Keys, value: str) -> None:
    advice = f" Set {dotted(keys)} to {value} yourself."
    _rewrite(path, lambda: _with_value(Document.read(path), keys, value), advice)


def add_entries(path: Path, entries: Mapping[str, str], head: str | None = None) -> None:
    """Put each entry under its top-level key. With `head`, the file is new and starts with it."""

    def edited() -> bytes:
        document = Document.parse(path, head.encode()) if head else Document.read(path)
        text = document.text
        for key, entry in entries.items():
            text = _with_entry(text, key, entry)
        data = text.encode(document.encoding)
        try:
            validate(Document.parse(path, data))
        except HybridError:
            advice = "Give --config a new file, and copy from it."
            raise HybridError(f"{path}: its layout cannot be added to. {advice}") from None
        return data

    _rewrite(path, edited)


def _with_entry(text: str, key: str, entry: str) -> str:
    """Put `entry` first under a top-level key, and change no other line."""
    newline = "\r\n" if "\r\n" in text else "\n"
    if not text.endswith("\n"):
        text += newline
    section = re.compile(rf"^{key}: *(?:#.*)?\r?\n(?=(?:\s*#.*\n|\s*\n)*( *))", re.MULTILINE)
    if not section.search(text):
        text += f"{key}:{newline}"
    found = section.search(text)
    assert found
    indented = textwrap.indent(entry, found[1] or "  ").replace("\n", newline)
    return text[: found.end()] + indented + text[found.end() :]


def _with_value(document: Document, keys: Keys, value: str) -> bytes:
    node, line, found = document.find(keys)
    refusal = f"{document.path}:{line}: {dotted(keys)}: {{}}. Set it to {value} yourself."
    if found != list(keys) or not isinstance(node, ScalarNode):
        raise HybridError(refusal.format("is not in the file"))
    if VARIABLE.search(node.value):
        raise HybridError(refusal.format("comes from the environment"))
    value = value.replace("${", "$${")
    expected = document.values()
    parent: Any = expected
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = value
    before, after = document.text[: node.start_mark.index], document.text[node.end_mark.index :]
    spellings = {None: value, "'": "'{}'".format(value.replace("'", "''"))}
    double_quoted = json.dumps(value, ensure_ascii=False)
    for spelling in (spellings.get(node.style or None, double_quoted), double_quoted):
        data = (before + spelling + after).encode(document.encoding)
        with contextlib.suppress(HybridError):
            if Document.parse(document.path, data).values() == expected:
                return data
    raise HybridError(refusal.format("cannot be changed alone, as with an anchor or an alias"))


def _rewrite(path: Path, edited: Callable[[], bytes], advice: str = "") -> None:
    """Replace the file under a lock, so that readers see the old one or the new one."""
    target = path.resolve()
    try:
        with _locked(target.parent):
            _replace(target, edited())
    except OSError as error:
        raise HybridError(f"{path}: cannot be written: {error.strerror}.{advice}") from None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder, since movers of two tables share one file, and that is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no such locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(target: Path, data: bytes) -> None:
    old = target.stat() if target.exists() else None
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        draft.touch(0o600 if old else 0o666, exist_ok=False)
        with draft.open("wb") as file:
            if old:
                with contextlib.suppress(PermissionError):
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), old.st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
