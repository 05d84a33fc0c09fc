"""The row policies and grants of one replica that bear on a hybrid table.

Each row comes with its sign, a hash that ClickHouse computes. A view can add up the signs of the
same rows at any time, and so tell whether they are still those that it was made for.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from hybridproxy.clickhouse.capabilities import has_grant
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import TableName
from hybridproxy.sql.quote import among, identifier, literal
from hybridproxy.tables.access import IS_OURS, POLICY_COLUMNS, Policy
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.fence.accounts import Accounts, Grant, Grantee, RoleGrant

POLICY_RIGHTS = "CREATE ROW POLICY, DROP ROW POLICY"
ACCESS_TABLES = ("system.row_policies", "system.grants", "system.role_grants")

_RECIPIENTS = "is_restrictive, apply_to_all, arraySort(apply_to_list), arraySort(apply_to_except)"
_RECIPIENTS_SIGN = f"cityHash64(toString(({_RECIPIENTS})))"
_POLICY_SIGN = f"cityHash64(toString((database, table, select_filter, {_RECIPIENTS})))"
_GRANTEE = "coalesce(user_name, role_name)"
_ROLE_SIGN = "cityHash64(toString((user_name, role_name, granted_role_name)))"
_IS_SELECT = (
    "toString(access_type) IN ('SELECT', 'ALL') AND NOT (is_partial_revoke AND grant_option)"
)
_WILDCARDS = "SELECT hasColumnInTable('system', 'grants', 'is_wildcard')"
_STORAGES = "SELECT count() FROM system.user_directories WHERE type NOT IN ('users_xml', 'ldap')"

_tells_wildcards: weakref.WeakKeyDictionary[ClickHouse, bool] = weakref.WeakKeyDictionary()


class SignedPolicy(NamedTuple):
    policy: Policy
    sign: int
    recipients_sign: int  # which a copy of it has too


class SignedGrant(NamedTuple):
    grant: Grant
    sign: int
    is_uneven: bool  # it may open more of our objects than of the hot table


class SignedRole(NamedTuple):
    grant: RoleGrant
    sign: int


class Changes(NamedTuple):
    """Two parts of a SELECT that gives one row."""

    condition: str  # true if there are any
    rest: str  # from FROM on


@dataclass(frozen=True)
class GrantsQuery:
    """The SQL that picks and signs the rows of system.grants for one hybrid table."""

    hot: TableName
    views: Sequence[TableName]  # the names of our objects over the lake start with one of these
    tells_wildcards: bool = True

    @property
    def sign(self) -> str:
        columns = "user_name, role_name, database, table, column, is_partial_revoke"
        return f"cityHash64(toString(({columns}, {self.is_wildcard})))"

    @property
    def is_wildcard(self) -> str:
        """Where the server does not tell, any name may be a prefix."""
        return "is_wildcard" if self.tells_wildcards else "1"

    @property
    def is_relevant(self) -> str:
        databases = sorted({name.database for name in (self.hot, *self.views)})
        named = " OR ".join(self._names("database", each) for each in databases)
        return f"(isNull(database) OR {named})"

    @property
    def is_uneven(self) -> str:
        hot = self.hot
        closes = [f"database = {literal(hot.database)} AND {self._names('table', hot.name)}"]
        opens = []
        for view in self.views:
            names = (
                f"(startsWith(table, {literal(view.name)}) OR {self._names('table', view.name)})"
            )
            here = f"database = {literal(view.database)} AND {names}"
            if view.database == hot.database:
                opens.append(f"{here} AND table != {literal(hot.name)}")
            else:
                opens += [here, f"isNull(table) AND {self._names('database', view.database)}"]
                closes.append(f"isNull(table) AND {self._names('database', hot.database)}")
        return f"ifNull(if(is_partial_revoke, {' OR '.join(closes)}, {' OR '.join(opens)}), 0)"

    def _names(self, column: str, name: str) -> str:
        prefix = f"{self.is_wildcard} AND startsWith({literal(name)}, {column})"
        return f"({column} = {literal(name)} OR {prefix})"


@dataclass(frozen=True)
class Rules:
    """As far as the proxy's account can see them."""

    own_user: str
    hot_tables: Sequence[TableName]
    query: GrantsQuery
    policies: Sequence[SignedPolicy] = ()  # all but ours, of any table
    grants: Sequence[SignedGrant] = ()
    roles: Sequence[SignedRole] = ()
    unreadable: Collection[str] = field(default_factory=frozenset)  # of ACCESS_TABLES
    may_create_policies: bool = False

    @cached_property
    def accounts(self) -> Accounts:
        return Accounts((row.grant for row in self.grants), (row.grant for row in self.roles))

    def policies_on(self, table: TableName) -> list[SignedPolicy]:
        return [row for row in self.policies if row.policy.covers(table)]

    def uneven(self) -> set[Grantee]:
        """Those who may have more rights to our objects than to the hot table."""
        return self.accounts.with_holders(row.grant.grantee for row in self.grants if row.is_uneven)

    def changes(
        self,
        named_roles: Collection[str] = (),
        copied: Sequence[SignedPolicy] = (),
        copied_to: Sequence[TableName] = (),
    ) -> Changes:
        """How a view can tell that the rules are no longer these. It needs the proxy's rights.

        Also watched are who holds `named_roles`, and the copies of policies on `copied_to`.
        """
        accounts, uneven = self.accounts, self.uneven()
        watched = sorted({each.name for each in accounts.with_roles(uneven)})
        held = accounts.with_holders(uneven | {Grantee(name, True) for name in named_roles})
        roles = sorted(each.name for each in held if each.is_role)

        covered = " OR ".join(
            f"database = {literal(table.database)} AND {among('table', [table.name, '', '*'])}"
            for table in self.hot_tables
        )
        selects = [
            "SELECT toUInt64(0) AS sign",
            f"SELECT {_POLICY_SIGN} FROM system.row_policies "
            f"WHERE select_filter != '' AND NOT {IS_OURS} AND ({covered})",
        ]
        total = sum(
            row.sign for row in self.policies if any(map(row.policy.covers, self.hot_tables))
        )
        if copied:
            tables = " OR ".join(table.condition("table") for table in copied_to)
            selects.append(
                f"SELECT {_RECIPIENTS_SIGN} FROM system.row_policies WHERE {IS_OURS} AND ({tables})"
            )
            total += len(copied_to) * sum(row.recipients_sign for row in copied)
        if "system.grants" not in self.unreadable:
            picked = self.query.is_uneven
            if watched:
                picked = f"({picked} OR {among(_GRANTEE, watched)} AND {self.query.is_relevant})"
            selects.append(
                f"SELECT {self.query.sign} FROM system.grants WHERE {_IS_SELECT} AND {picked}"
            )
            total += sum(row.sign for row in self.grants if row.grant.grantee.name in watched)
        if (watched or roles) and "system.role_grants" not in self.unreadable:
            selects.append(
                f"SELECT {_ROLE_SIGN} FROM system.role_grants "
                f"WHERE {among(_GRANTEE, watched)} OR {among('granted_role_name', roles)}"
            )
            total += sum(
                row.sign
                for row in self.roles
                if row.grant.grantee.name in watched or row.grant.role in roles
            )
        # The caller's settings reach into a view, and must not hide a row from the sum.
        settings = "SETTINGS additional_table_filters = '{}', read_overflow_mode = 'throw'"
        return Changes(
            f"sum(sign) != {total % 2**64}", f"FROM ({' UNION ALL '.join(selects)}) {settings}"
        )


async def read_rules(clickhouse: ClickHouse, definition: Definition) -> Rules:
    unreadable = set()

    async def rows(columns: str, table: str, where: str = "1") -> list[list[Any]]:
        try:
            found = await clickhouse.rows(f"SELECT {columns} FROM {table} WHERE {where}", QUIET)
        except ClickHouseError as error:
            if not is_denied(error):
                raise
            unreadable.add(table)
            return []
        return sorted(found, key=repr)

    views = [segment.view for segment in definition.segments if segment.iceberg]
    query = GrantsQuery(definition.segments[0].table, views, await _wildcards(clickhouse))
    policies = await rows(
        f"{_POLICY_SIGN}, {_RECIPIENTS_SIGN}, {POLICY_COLUMNS}",
        "system.row_policies",
        f"select_filter != '' AND NOT {IS_OURS}",
    )
    grants = await rows(
        f"{query.sign}, {query.is_uneven}, {_GRANTEE}, isNull(user_name), database, table, column, "
        f"is_partial_revoke, {query.is_wildcard}",
        "system.grants",
        f"{_IS_SELECT} AND {query.is_relevant}",
    )
    roles = await rows(
        f"{_ROLE_SIGN}, {_GRANTEE}, isNull(user_name), granted_role_name", "system.role_grants"
    )
    return Rules(
        clickhouse.user or "default",
        definition.hot_tables,
        query,
        [SignedPolicy(Policy(*row), sign, recipients) for sign, recipients, *row in policies],
        [_signed_grant(row, query) for row in grants],
        [
            SignedRole(RoleGrant(Grantee(name, bool(is_role)), role), sign)
            for sign, name, is_role, role in roles
        ],
        frozenset(unreadable),
        await _may_create_policies(clickhouse, definition.name.database),
    )


async def stores_policies(clickhouse: ClickHouse) -> bool:
    """False of a server that takes its accounts from users.xml alone."""
    try:
        return bool(await clickhouse.value(_STORAGES, QUIET))
    except ClickHouseError as error:
        if not is_denied(error):
            raise
        return True


async def _may_create_policies(clickhouse: ClickHouse, database: str) -> bool:
    is_granted = await has_grant(clickhouse, f"{POLICY_RIGHTS} ON {identifier(database)}.*")
    return is_granted and await stores_policies(clickhouse)


async def _wildcards(clickhouse: ClickHouse) -> bool:
    if clickhouse not in _tells_wildcards:
        try:
            _tells_wildcards[clickhouse] = bool(await clickhouse.value(_WILDCARDS, QUIET))
        except ClickHouseError as error:
            if not is_denied(error):
                raise
            return False
    return _tells_wildcards[clickhouse]


def _signed_grant(row: Sequence[Any], query: GrantsQuery) -> SignedGrant:
    sign, is_uneven, name, is_role, database, table, column, is_revoke, is_wildcard = row
    if not query.tells_wildcards:  # take it for what opens the least, but for the usual `name__*`
        is_wildcard = is_revoke or any(table == view.name for view in query.views)
        is_wildcard = is_wildcard or (table or "").endswith("__")
    grantee = Grantee(name, bool(is_role))
    grant = Grant(grantee, database, table, column, bool(is_revoke), bool(is_wildcard))
    return SignedGrant(grant, sign, bool(is_uneven))
