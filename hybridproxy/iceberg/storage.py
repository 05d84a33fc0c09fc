"""Tell ClickHouse to read exactly one commit of an Iceberg table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from hybridproxy.clickhouse.settings import S3_RETRIES
from hybridproxy.errors import HybridError
from hybridproxy.ledger.field_map import FieldMap
from hybridproxy.ledger.state import Ledger, SnapshotRef
from hybridproxy.model import DataFile, Snapshot, digest
from hybridproxy.sql.quote import among, identifier, literal

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ancestry:
    """The current snapshot and those of its ancestors that have not expired, newest first."""

    snapshots: tuple[SnapshotRef, ...]
    cut_off: bool  # the oldest had a parent
    others: frozenset[int]  # the table's snapshots that are not among them

    def has(self, snapshot: SnapshotRef) -> bool:
        """Another writer's delete descends from a snapshot. A rollback or a restore does not."""
        if snapshot in self.snapshots:
            return True
        if not self.snapshots or self.snapshots[-1][1:] <= snapshot[1:]:
            return False
        return self.cut_off or snapshot.id not in self.others


class StoredField(NamedTuple):
    name: str
    doc: str


@dataclass(frozen=True)
class Commit:
    location: str  # of the table
    snapshot: Snapshot
    has_snapshot: bool  # false until the first commit of data
    lacking: Mapping[str, Sequence[str]]  # column -> names of the files written before it existed
    with_null: frozenset[str]  # columns that may read as NULL
    dates: frozenset[str]  # columns of Iceberg's type date
    properties: Mapping[str, str] = field(repr=False)  # the storage's, as the catalog gave them
    uuid: str
    updated_ms: int
    ancestry: Ancestry
    fields: Mapping[int, StoredField]  # the top level of the schema, by id
    ledger: Ledger
    deletes_metadata: bool  # the catalog or other writers may remove older metadata files

    def named(self, fields: FieldMap | None) -> Commit:
        """With its facts under the names of the columns, in place of the fields' own."""
        if not fields:
            return self
        names = {
            self.fields[each.id].name: name
            for name, each in fields.columns.items()
            if each.id in self.fields
        }

        def renamed(facts: Mapping[str, _T]) -> dict[str, _T]:
            return {names[name]: fact for name, fact in facts.items() if name in names}

        def spans(file: DataFile) -> dict[str, tuple[int, int]]:
            found = renamed(file.spans).items()
            return {name: span for name, span in found if not fields.columns[name].conversions}

        files = tuple(replace(file, spans=spans(file)) for file in self.snapshot.files)
        meaning = [(name, *each.meaning) for name, each in fields.columns.items()]
        reading = digest(self.snapshot.reading, meaning)
        return replace(
            self,
            snapshot=replace(self.snapshot, files=files, reading=reading),
            lacking=renamed(self.lacking),
            with_null=frozenset(renamed(dict.fromkeys(self.with_null))),
            dates=frozenset(renamed(dict.fromkeys(self.dates))),
        )

    def engine(self, own: Mapping[str, str]) -> str:
        """For CREATE TABLE. ClickHouse masks the secret wherever it shows an engine."""
        kind, arguments = self._arguments(own)
        retries = f", s3_retry_attempts = {S3_RETRIES}" if kind == "S3" else ""
        return f"Iceberg{kind}({arguments}) {self._pin()}{retries}"

    def function(self, own: Mapping[str, str]) -> str:
        """It takes s3_retry_attempts from the query's settings."""
        kind, arguments = self._arguments(own)
        return f"iceberg{kind}({arguments}, {self._pin()})"

    def _pin(self) -> str:
        # Unpinned, ClickHouse reads the newest metadata file in the folder, committed or not.
        root, metadata = _path(self.location), _path(self.snapshot.metadata_location)
        if not metadata.startswith(f"{root}/"):
            raise HybridError(f"ClickHouse cannot read metadata that lies outside {self.location}")
        return f"SETTINGS iceberg_metadata_file_path = {literal(metadata[len(root) + 1 :])}"

    def _arguments(self, own: Mapping[str, str]) -> tuple[str, str]:
        return _arguments(self.location, self.properties, own, url_end="/")


def parquet_function(location: str, properties: Mapping[str, str], own: Mapping[str, str]) -> str:
    """Reads one Parquet file, by the address and the keys with which a table is read."""
    kind, arguments = _arguments(location, properties, own)
    return f"s3({arguments})" if kind == "S3" else f"file({arguments})"


def _arguments(
    location: str, properties: Mapping[str, str], own: Mapping[str, str], url_end: str = ""
) -> tuple[str, str]:
    """`own` are the catalog's properties in the file. Vended keys expire, so are not used."""
    scheme = urlsplit(location).scheme
    if scheme in ("", "file"):
        return "Local", literal(_path(location))
    if scheme not in ("s3", "s3a", "s3n"):
        raise HybridError(f"{location} is neither on local disk nor on S3")
    keys = [_property(own, key) for key in ("access-key-id", "secret-access-key")]
    token = _property(own, "session-token")
    credentials = [*keys, token] if all(keys) else ["NOSIGN"] if _anonymous(own) else []
    url = _url(location, {**properties, **own}) + url_end
    if collection := own.get("clickhouse.named-collection"):
        return "S3", f"{identifier(collection)}, url = {literal(url)}"
    if role := own.get("clickhouse.role-arn"):
        return "S3", f"{literal(url)}, extra_credentials(role_arn = {literal(role)})"
    return "S3", ", ".join(literal(argument) for argument in (url, *credentials) if argument)


def _url(location: str, properties: Mapping[str, str]) -> str:
    bucket, _, key = _path(location).partition("/")
    if endpoint := properties.get("clickhouse.endpoint") or properties.get("s3.endpoint"):
        scheme = "" if "://" in endpoint else "https://"
        return f"{scheme}{endpoint.rstrip('/')}/{bucket}/{key}"
    region = _property(properties, "region")
    return f"https://{bucket}.s3{'.' + region if region else ''}.amazonaws.com/{key}"


def spellings(location: str) -> set[str]:
    """What ClickHouse's `_path` may be for a file. It differs by storage and by version."""
    bare = _path(location).lstrip("/")
    return {location, bare, f"/{bare}"}


def in_files(locations: Iterable[str], path: str = "_path") -> str:
    return among(path, sorted(each for location in locations for each in spellings(location)))


def _path(location: str) -> str:
    return location.removeprefix("file:").rpartition("://")[2].replace("///", "/").rstrip("/")


def _property(properties: Mapping[str, str], key: str) -> str:
    return properties.get(f"s3.{key}") or properties.get(f"client.{key}", "")


def _anonymous(properties: Mapping[str, str]) -> bool:
    return properties.get("s3.anonymous", "").lower() == "true"
