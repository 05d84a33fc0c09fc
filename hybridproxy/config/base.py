"""What every section of the file has in common."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)


class KeyProblem(ValueError):
    """Raised by a section's validator to blame a key below it, so that its line is shown."""

    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys = keys


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}


def _quantity(value: object, units: dict[str, float], example: str) -> float:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(value).lower())
    if not found or found[2] not in units:
        raise ValueError(f"write it like {example}")
    return float(found[1]) * units[found[2]]


_SECONDS = {
    word: seconds
    for words, seconds in [
        ("ms", 0.001),
        (" s sec second seconds", 1),
        ("m min minute minutes", 60),
        ("h hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    ]
    for word in words.split(" ")
}
_BYTES: dict[str, float] = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": 1024**power
    for power, prefix in enumerate("kmg", 1)
    for suffix in ("b", "ib")
}


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", ""), path.expanduser())


_QUANTITY = WithJsonSchema({"type": ["string", "number"]})
Seconds = Annotated[
    float, BeforeValidator(lambda v: _quantity(v, _SECONDS, "30s, 10m or 2h")), _QUANTITY
]
Bytes = Annotated[
    int, BeforeValidator(lambda v: int(_quantity(v, _BYTES, "64KB or 256MB"))), _QUANTITY
]
# A relative path starts at the configuration file's folder.
LocalPath = Annotated[Path, AfterValidator(_beside_the_file)]
