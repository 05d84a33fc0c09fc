"""multipart/form-data, as ClickHouse reads it."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hybridproxy.router.route import ExternalTable

_BOUNDARY = re.compile(r';\s*boundary=(?:"([^"]+)"|([^";\s]+))')
_DISPOSITION = re.compile(rb"^content-disposition:(.*)$", re.IGNORECASE | re.MULTILINE)
_ATTRIBUTE = re.compile(rb';\s*([\w*]+)=(?:"([^"\\]*)"|([^";\s]*))')
# ClickHouse joins repeated `query` fields, and by default refuses a field over 128 KiB.
_QUERY_FIELD_SIZE = 100_000
_MAX_PARTS = 1000


class FormPart(NamedTuple):
    name: bytes
    is_file: bool  # an external table, as opposed to a parameter
    head: bytes
    content: bytes


def parse(content_type: str, body: bytes) -> list[FormPart] | None:
    """The form's parts. None if it is anything but plainly well formed."""
    if not (found := _BOUNDARY.search(content_type)):
        return None
    marker = b"\r\n--" + (found[1] or found[2]).encode(errors="surrogateescape")
    before, *sections = (b"\r\n" + body).split(marker, _MAX_PARTS)
    if before.strip() or not sections or sections.pop().rstrip() != b"--":
        return None
    parts = []
    for section in sections:
        head, blank, content = section.partition(b"\r\n\r\n")
        disposition = _DISPOSITION.search(head)
        if not (blank and disposition and head.startswith(b"\r\n")):
            return None
        attributes = {k.lower(): a or b for k, a, b in _ATTRIBUTE.findall(disposition[1])}
        if not attributes.get(b"name"):
            return None
        parts.append(FormPart(attributes[b"name"], b"filename" in attributes, head[2:], content))
    return parts


def _field(name: bytes, value: bytes) -> FormPart:
    return FormPart(name, False, b'Content-Disposition: form-data; name="%b"' % name, value)


def query_parts(statement: bytes) -> Iterator[FormPart]:
    for start in range(0, len(statement), _QUERY_FIELD_SIZE):
        yield _field(b"query", statement[start : start + _QUERY_FIELD_SIZE])


def table_parts(table: ExternalTable) -> Iterator[FormPart]:
    name = table.name.encode()
    yield _field(name + b"_structure", table.structure.encode(errors="surrogateescape"))
    yield _field(name + b"_format", b"Native")
    head = b'Content-Disposition: form-data; name="%b"; filename="%b"' % (name, name)
    yield FormPart(name, True, head, table.native)


def build(parts: Iterable[FormPart]) -> tuple[bytes, list[bytes]]:
    """The Content-Type and the body, in pieces, so that no content is copied."""
    boundary = secrets.token_hex(16).encode()
    pieces = []
    for part in parts:
        pieces += [b"--%b\r\n%b\r\n\r\n" % (boundary, part.head), part.content, b"\r\n"]
    return b"multipart/form-data; boundary=" + boundary, [*pieces, b"--%b--\r\n" % boundary]
