"""The ledger as the text of an Iceberg table's property."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

from hybridproxy.errors import HybridError
from hybridproxy.ledger.migrations import migrated
from hybridproxy.ledger.state import VERSION, Ledger

PROPERTY = "hybridproxy.ledger"
_PACKED_FROM = 4096


def decode(properties: Mapping[str, str], table: str) -> Ledger:
    """Read the ledger of any version from a table's properties."""
    try:
        stored: dict[str, Any] = json.loads(properties.get(PROPERTY, "{}"))
        if "packed" in stored:
            stored = json.loads(zlib.decompress(base64.b64decode(stored["packed"])))
        return Ledger.model_validate(migrated(stored))
    except (ValueError, TypeError, KeyError, zlib.error) as error:
        raise HybridError(
            f"Iceberg table {table}: this version cannot read the property {PROPERTY}. "
            "Use the hybridproxy that wrote it, or restore it from an earlier metadata file."
        ) from error


def encode(ledger: Ledger) -> str:
    fields = ledger.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    text = json.dumps({**fields, "version": VERSION})
    if len(text) < _PACKED_FROM:
        return text
    packed = base64.b64encode(zlib.compress(text.encode(), 9)).decode()
    return json.dumps({"version": VERSION, "packed": packed})
