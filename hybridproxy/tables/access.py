"""Carry the hot table's row policies and column grants over to its rows in the lake.

They become a condition on currentUser() in the segment's views. Those then read the lake with the
proxy's rights, and no table is left through which anyone could read it unfiltered.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import TableName, digest
from hybridproxy.sql.quote import among, literal

POLICIES = (
    "SELECT database, table, select_filter, is_restrictive, apply_to_all, apply_to_list, "
    "apply_to_except FROM system.row_policies"
)
_ROLES = "SELECT coalesce(user_name, role_name), granted_role_name FROM system.role_grants"
_REVOKES = (
    "SELECT coalesce(user_name, role_name), database, table FROM system.grants "
    "WHERE is_partial_revoke AND NOT grant_option AND toString(access_type) IN ('SELECT', 'ALL') "
    "AND table IS NOT NULL"
)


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


@dataclass(frozen=True)
class AccessRules:
    """What the proxy's account can see of them."""

    policies: list[Policy] | None
    roles: list[list[str]] | None  # pairs of a grantee and its role
    revokes: list[list[str]]  # grantee, database and table

    @classmethod
    async def read(cls, clickhouse: ClickHouse) -> AccessRules:
        async def rows(query: str) -> list[list[Any]] | None:
            try:
                return sorted(await clickhouse.rows(query, QUIET), key=repr)
            except ClickHouseError as error:
                if not is_denied(error):
                    raise
                return None

        found, revokes = await rows(POLICIES), await rows(_REVOKES) or []
        policies = None if found is None else [Policy(*row) for row in found]
        return cls(policies, await rows(_ROLES) if policies or revokes else [], revokes)

    def condition(self, tables: Collection[TableName], own_user: str) -> str:
        """True of the rows that the current user may read in `tables`. Empty if that is all."""
        policies = policies_on(self.policies or (), tables)
        revoked = {name for name, *table in self.revokes if TableName(*table) in tables}
        terms = []
        if revoked:
            terms.append(_refuse(self._is_one_of(revoked), "a column of it is revoked from you"))
        if not policies:
            return " AND ".join(terms)

        def applies(policy: Policy) -> str:
            listed = "1" if policy.to_all else self._is_one_of(policy.to)
            return f"({listed} AND NOT {self._is_one_of(policy.excepted)})"

        permitted = [f"({applies(p)} AND ({p.condition}))" for p in policies if not p.restrictive]
        unlisted = f"NOT ({' OR '.join(map(applies, policies))})"
        terms.append(f"({' OR '.join([*permitted, unlisted])})")
        terms += [f"(NOT {applies(p)} OR ({p.condition}))" for p in policies if p.restrictive]
        # A server may hide all rows from the users whom no policy names. The proxy's account can
        # tell that it does not only by being one of them, and it cannot see whom a role stands for
        # without the grant.
        if self.roles is None or any(p.applies_to(self._names(own_user)) for p in policies):
            stranger = f"{unlisted} AND currentUser() != {literal(own_user)}"
            terms.append(_refuse(stranger, "no row policy of it names you"))
        return " AND ".join(terms)

    def _names(self, user: str) -> set[str]:
        return {user} | {r for _, r in self.roles or () if user in self._holders([r])}

    def _holders(self, names: Iterable[str]) -> set[str]:
        grantees, found = defaultdict(set), set(names)
        for grantee, role in self.roles or ():
            grantees[role].add(grantee)
        while more := {each for name in found for each in grantees[name]} - found:
            found |= more
        return found

    def _is_one_of(self, names: Iterable[str]) -> str:
        return among("currentUser()", sorted(self._holders(names)))


def _refuse(condition: str, why: str) -> str:
    return f"throwIf({condition}, {literal(f'The cold rows of this table are closed: {why}')}) = 0"
