"""Who may read which columns of a table, worked out from system.grants and system.role_grants."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from hybridproxy.model import TableName


class Grantee(NamedTuple):
    name: str
    is_role: bool = False


class Grant(NamedTuple):
    """A grant or a partial revoke of SELECT. None stands for every database, table or column."""

    grantee: Grantee
    database: str | None = None
    table: str | None = None
    column: str | None = None
    is_revoke: bool = False
    is_wildcard: bool = False  # its last name is a prefix

    @property
    def path(self) -> list[str]:
        return [name for name in (self.database, self.table, self.column) if name is not None]

    @property
    def precedence(self) -> tuple[list[int], bool]:
        """Of the rows that cover a column, the narrowest decides."""
        return [len(name) for name in self.path], not self.is_wildcard

    def covers(self, table: TableName, column: str) -> bool:
        path = self.path
        wanted = [table.database, table.name, column][: len(path)]
        if self.is_wildcard and path:
            return path[:-1] == wanted[:-1] and wanted[-1].startswith(path[-1])
        return path == wanted


class RoleGrant(NamedTuple):
    grantee: Grantee
    role: str


class Accounts:
    """Every granted role counts, since an account may enable any of them."""

    def __init__(self, grants: Iterable[Grant], role_grants: Iterable[RoleGrant]) -> None:
        self._grants: dict[Grantee, list[Grant]] = defaultdict(list)
        for grant in sorted(grants, key=lambda each: each.precedence):
            self._grants[grant.grantee].append(grant)
        self._roles: dict[Grantee, set[Grantee]] = defaultdict(set)
        self._holders: dict[Grantee, set[Grantee]] = defaultdict(set)
        for grantee, name in role_grants:
            role = Grantee(name, is_role=True)
            self._roles[grantee].add(role)
            self._holders[role].add(grantee)

    @property
    def grantees(self) -> list[Grantee]:
        """Those that have a grant of their own."""
        return sorted(self._grants)

    def with_roles(self, grantees: Iterable[Grantee]) -> set[Grantee]:
        """They, their roles, and the roles of those."""
        return _reachable(grantees, self._roles)

    def with_holders(self, grantees: Iterable[Grantee]) -> set[Grantee]:
        """They, and all who hold one of them as a role, however indirectly."""
        return _reachable(grantees, self._holders)

    def granted(self, grantee: Grantee, table: TableName, columns: Collection[str]) -> set[str]:
        """The columns that its own grants open, without its roles'."""
        found = set()
        for column in columns:
            covering = [g for g in self._grants.get(grantee, ()) if g.covers(table, column)]
            if covering and not covering[-1].is_revoke:
                found.add(column)
        return found

    def readable(self, grantee: Grantee, table: TableName, columns: Collection[str]) -> set[str]:
        """The columns that it may read, by its own grants or by its roles'."""
        found: set[str] = set()
        for each in self.with_roles([grantee]):
            found |= self.granted(each, table, columns)
        return found


def _reachable(start: Iterable[Grantee], edges: Mapping[Grantee, set[Grantee]]) -> set[Grantee]:
    found = set(start)
    waiting = list(found)
    while waiting:
        new = edges.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found
