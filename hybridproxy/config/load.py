"""Read the configuration file, and find a key in it."""

from __future__ import annotations

import os
import re
from pathlib import Path

from pydantic import ValidationError

from hybridproxy.config.document import Document, Keys, Value, dotted
from hybridproxy.config.problems import describe
from hybridproxy.config.schema import Config
from hybridproxy.errors import HybridError

VARIABLE = re.compile(r"\$(\$)\{|\$\{(?:([A-Za-z_]\w*)(?::-([^}]*))?\})?")


def load(path: Path) -> Config:
    return validate(Document.read(path))


def validate(document: Document) -> Config:
    values = _fill_in(document, document.values(), [])
    try:
        return Config.model_validate(values, context={"folder": document.path.absolute().parent})
    except ValidationError as error:
        raise HybridError(describe(document, Config, error)) from None


def _fill_in(document: Document, value: Value, keys: Keys) -> Value:
    """Replace ${NAME} and ${NAME:-default}. It follows parsing, so no value can become syntax."""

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
    return value and VARIABLE.sub(look_up, value)


def locate(path: Path, *keys: str | int) -> str:
    """`hybrid.yaml:12`: the key's line, or its nearest parent's. Never raises."""
    try:
        return Document.read(path).where(keys)
    except (HybridError, RecursionError):
        return str(path)
