"""Row policies, as system.row_policies lists them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from hybridproxy.model import TableName, digest

OWN_POLICY_PREFIX = "hybridproxy-"  # of the names of those that we put on our own objects
IS_OURS = f"startsWith(short_name, '{OWN_POLICY_PREFIX}')"
POLICY_COLUMNS = (
    "database, table, select_filter, is_restrictive, apply_to_all, apply_to_list, apply_to_except"
)
POLICY_SOURCE = f"FROM system.row_policies WHERE NOT {IS_OURS}"
POLICIES = f"SELECT {POLICY_COLUMNS} {POLICY_SOURCE}"
# How the error of an object starts that was made for other rules than the table now has.
RIGHTS_CHANGED = "Row policies or grants have changed since"


class Policy(NamedTuple):
    database: str
    table: str
    condition: str | None
    restrictive: bool
    to_all: bool
    to: list[str]
    excepted: list[str]

    def covers(self, name: TableName) -> bool:
        return self.database == name.database and self.table in (name.name, "", "*")

    def applies_to(self, names: Collection[str]) -> bool:
        """`names` are a user's own and those of its roles."""
        listed = self.to_all or any(name in self.to for name in names)
        return listed and not any(name in self.excepted for name in names)


def policies_on(policies: Iterable[Policy], tables: Collection[TableName]) -> list[Policy]:
    return [p for p in policies if p.condition and any(map(p.covers, tables))]


def policies_digest(policies: Iterable[Policy], tables: Collection[TableName]) -> str:
    found = sorted(repr(tuple(policy)) for policy in policies_on(policies, tables))
    return digest(found) if found else ""
