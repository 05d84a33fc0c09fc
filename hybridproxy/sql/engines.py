"""What a table engine's name says about it."""

from __future__ import annotations

import re

_MERGE_TREE = re.compile(r"(Replicated|Shared)?(\w*)MergeTree")
_FILES = ("iceberg", "deltalake", "hudi", "paimon", "s3", "gcs", "azure", "hdfs", "file", "url")
_FORWARDING = ("Distributed", "View", "MaterializedView", "Merge", "Buffer", "Alias", "Proxy")


def is_merge_tree(engine: str) -> bool:
    return _MERGE_TREE.fullmatch(engine) is not None


def is_replicated(engine: str) -> bool:
    return bool((found := _MERGE_TREE.fullmatch(engine)) and found[1])


def has_replication_log(engine: str) -> bool:
    """Replicated and not Shared: each replica follows a log in Keeper, and has parts of its own."""
    return is_replicated(engine) and engine.startswith("Replicated")


def merging_mode(engine: str) -> str:
    """Replacing, Summing and so on. Empty if merges change no row."""
    found = _MERGE_TREE.fullmatch(engine)
    return found[2] if found else ""


def is_lake(engine: str) -> bool:
    """Whether an engine, or a table function, reads files."""
    return engine.lower().startswith(_FILES)


def may_forward(engine: str) -> bool:
    """Whether other servers may be the ones that evaluate a query on it."""
    return engine in _FORWARDING
