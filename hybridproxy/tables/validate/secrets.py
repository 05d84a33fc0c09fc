"""Secrets that would stand in the definition of a published table, and so in its backups."""

from __future__ import annotations

import contextlib

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.config.fragments import parse_table_name
from hybridproxy.config.schema import Config
from hybridproxy.model import TableName
from hybridproxy.sql.quote import readable

_RISK = "ClickHouse keeps it in a table's definition, which BACKUP DATABASE writes in plain text."
_SECRET_KEYS = ("s3.secret-access-key", "client.secret-access-key")
_INSTEAD_OF_KEYS = ("clickhouse.named-collection", "clickhouse.role-arn")


async def secret_warnings(clickhouse: ClickHouse, config: Config, name: TableName) -> list[str]:
    """For each such secret, how to put it into a named collection."""
    warnings = []
    for segment in config.hybrid_tables[name].segments:
        if segment.iceberg and _gives_keys(config, segment.iceberg.catalog):
            warnings.append(_about_catalog(segment.iceberg.catalog, config.upstream.user))
        elif segment.source and await _holds_secret(clickhouse, segment.source):
            warnings.append(
                f"{name}: the source of segment {segment.name} holds a secret. {_RISK} Put the "
                "function's arguments into a named collection, and give it that collection's name."
            )
    return warnings


def _gives_keys(config: Config, catalog: str) -> bool:
    properties = config.catalogs[catalog]
    if any(properties.get(key) for key in _INSTEAD_OF_KEYS):
        return False
    return any(properties.get(key) for key in _SECRET_KEYS)


def _about_catalog(catalog: str, user: str) -> str:
    collection = "hybridproxy_lake"
    return (
        f"catalog {catalog} gives ClickHouse its S3 secret. {_RISK} Put the keys into a named "
        "collection instead. On each server, with your keys in place of the dots, run:\n"
        f"  CREATE NAMED COLLECTION {collection} AS "
        "access_key_id = '...', secret_access_key = '...';\n"
        f"  GRANT NAMED COLLECTION ON {collection} TO {readable(user)};\n"
        f"Then add `clickhouse.named-collection: {collection}` to the catalog's entry."
    )


async def _holds_secret(clickhouse: ClickHouse, source: str) -> bool:
    """ClickHouse knows which arguments are secret: it hides them when it prints a statement."""
    if parse_table_name(source, "any"):
        return False
    with contextlib.suppress(ClickHouseError):
        return b"[HIDDEN]" in await clickhouse.execute(f"EXPLAIN AST SELECT 1 FROM {source}", QUIET)
    return False
