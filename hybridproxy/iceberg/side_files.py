"""Small Parquet files in the lake's storage that belong to no snapshot. Everything here blocks.

They are Parquet because a table bucket takes nothing else into a table's data folder.
"""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileInfo, FileSelector
from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.io import FileIO, load_file_io
from pyiceberg.io.pyarrow import PyArrowFileIO

RIGHTS = (
    "The keys must allow s3:GetObject, s3:PutObject, s3:DeleteObject and s3:ListBucket, or files "
    "could not be erased, nor those of a killed move found. Amazon S3 Tables cannot be used."
)


def write(io: FileIO, location: str, row: Mapping[str, str]) -> None:
    with io.new_output(location).create(overwrite=True) as stream:
        pq.write_table(pa.Table.from_pylist([dict(row)]), stream)


def read(io: FileIO, location: str) -> dict[str, str] | None:
    """None if the file is gone."""
    try:
        with io.new_input(location).open() as stream:
            return dict(pq.read_table(stream).to_pylist()[0])
    except FileNotFoundError:
        return None


def content(io: FileIO, location: str) -> bytes:
    """Empty if it cannot be read, as while it is being replaced."""
    try:
        with io.new_input(location).open() as stream:
            return stream.read()
    except OSError:
        return b""


def listed(io: FileIO, folder: str, pattern: str) -> list[tuple[str, re.Match[str], FileInfo]]:
    """The files whose names match. Iceberg's own FileIO cannot list."""
    arrow = PyArrowFileIO(io.properties)
    scheme, host, path = arrow.parse_location(folder, arrow.properties)
    selector = FileSelector(path, allow_not_found=True)
    return [
        (f"{folder}/{file.base_name}", name, file)
        for file in arrow.fs_by_scheme(scheme, host).get_file_info(selector)
        if (name := re.match(pattern, file.base_name))
    ]


def write_probe(io: FileIO, stem: str) -> tuple[str, str]:
    """A file to read and delete, and its token. It lists first, which leaves nothing behind."""
    token = secrets.token_hex(8)
    listed(io, stem, "")
    location = f"{stem}-{token}.parquet"
    write(io, location, {"token": token})
    return location, token


def is_local(location: str) -> bool:
    return location.startswith(("/", "file:"))


def is_denied(error: Exception) -> bool:
    """Whether S3 has refused a request that it will refuse again."""
    return re.search("ACCESS_DENIED|AccessDenied|MethodNotAllowed", str(error)) is not None


def delete(io: FileIO, location: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        io.delete(location)


def warehouse_io(catalog: Catalog, warehouse: str) -> FileIO:
    return load_file_io(catalog.properties, warehouse)


def places_tables_itself(catalog: Catalog) -> bool:
    """Whether the server chooses a new table's location, and may hand out the keys to it."""
    return not isinstance(catalog, MetastoreCatalog)
