"""DuckDB, as another engine that reads the lake."""

import importlib.resources

import duckdb


def duck(*extensions):
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in (*extensions, "avro", "iceberg"):
        [path] = importlib.resources.files(f"duckdb_extension_{name}").rglob("*.duckdb_extension")
        connection.execute(f"LOAD '{path}'")
    return connection
