"""Read the configuration file, find a key in it, and change a value in it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml.nodes import ScalarNode

from hybridproxy.config.document import Document, Keys, Value, dotted
from hybridproxy.config.problems import describe
from hybridproxy.config.schema import Config
from hybridproxy.errors import HybridError

_VARIABLE = re.compile(r"\$(\$)\{|\$\{(?:([A-Za-z_]\w*)(?::-([^}]*))?\})?")


def load(path: Path) -> Config:
    document = Document.read(path)
    values = _fill_in(document, document.values(), [])
    try:
        return Config.model_validate(values, context={"folder": path.absolute().parent})
    except ValidationError as error:
        raise HybridError(describe(document, Config, error)) from None


def _fill_in(document: Document, value: Value, keys: Keys) -> Value:
    """${NAME} and ${NAME:-default}. After parsing, so that a value can never become syntax."""

    def look_up(found: re.Match[str]) -> str:
        escaped, name, default = found.groups()
        if escaped:
            return "${"
        if name is None:
            raise HybridError(
                f"{document.where(keys)}: {dotted(keys)}: write a variable as ${{NAME}} or "
                "${NAME:-default}, and those two characters themselves as $${."
            )
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise HybridError(
                f"{document.where(keys)}: {dotted(keys)}: the environment variable {name} is not "
                f"set. Set it, or give a default: ${{{name}:-value}}"
            )
        return os.environ[name]

    if isinstance(value, dict):
        return {key: _fill_in(document, item, [*keys, key]) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill_in(document, item, [*keys, index]) for index, item in enumerate(value)]
    return value and _VARIABLE.sub(look_up, value)


def locate(path: Path, *keys: str | int) -> str:
    """`hybrid.yaml:12`: the key's line, or its nearest parent's. Never raises."""
    try:
        return Document.read(path).where(keys)
    except (HybridError, RecursionError):
        return str(path)


def set_watermark(path: Path, table: object, name: str, value: str) -> None:
    set_value(path, ["tables", str(table), "watermarks", name], value)


def set_value(path: Path, keys: Keys, value: str) -> None:
    """Change one value and no other byte. Readers see the old file or the new one."""
    target = path.resolve()
    try:
        with _locked(target.parent):
            _replace(target, _with_value(Document.read(path), keys, value))
    except OSError as error:
        raise HybridError(
            f"{path}: cannot be written: {error.strerror}. Set {dotted(keys)} to {value} yourself."
        ) from None


def _with_value(document: Document, keys: Keys, value: str) -> bytes:
    node, line, found = document.find(keys)
    refusal = f"{document.path}:{line}: {dotted(keys)}: {{}}. Set it to {value} yourself."
    if found != list(keys) or not isinstance(node, ScalarNode):
        raise HybridError(refusal.format("is not in the file"))
    if _VARIABLE.search(node.value):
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
        data = document.mark + (before + spelling + after).encode(document.encoding)
        with contextlib.suppress(HybridError):
            if Document.parse(document.path, data).values() == expected:
                return data
    raise HybridError(refusal.format("cannot be changed alone, as with an anchor or an alias"))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Movers of two tables share one file. The folder is locked, since the file is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no such locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(target: Path, data: bytes) -> None:
    old = target.stat()
    descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            with contextlib.suppress(PermissionError):
                os.fchown(descriptor, old.st_uid, old.st_gid)
            os.fchmod(descriptor, old.st_mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(target)
    finally:
        Path(draft).unlink(missing_ok=True)
