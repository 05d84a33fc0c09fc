"""Small Parquet files in the lake's storage that belong to no snapshot. Everything here blocks.

They are Parquet because a table bucket takes nothing else into a table's data folder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.io import FileIO, load_file_io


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


def delete(io: FileIO, location: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        io.delete(location)


def warehouse_io(catalog: Catalog, warehouse: str) -> FileIO:
    return load_file_io(catalog.properties, warehouse)


def places_tables_itself(catalog: Catalog) -> bool:
    """Whether the server chooses a new table's location, and may hand out the keys to it."""
    return not isinstance(catalog, MetastoreCatalog)
