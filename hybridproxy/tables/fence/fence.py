"""What keeps each account to its own cold rows on one replica. It does no I/O.

A table is open while it has no row policy, and nobody may read more of our objects than of it.
Its views then run with the caller's rights. The tables under them ask the guard, a view that fails
once the table is no longer open.

Otherwise the table is fenced. Its views read the lake with the proxy's rights, and nobody else can.
They carry copies of its row policies, and fail once the rules are not those that were published.
Where policies cannot be copied, the views test currentUser() in their place.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from hybridproxy.model import Column, TableName, digest
from hybridproxy.sql.quote import among, identifier, literal, readable
from hybridproxy.tables.access import RIGHTS_CHANGED, Policy
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.fence.accounts import Grantee
from hybridproxy.tables.fence.row_filter import RowFilter
from hybridproxy.tables.fence.rules import POLICY_RIGHTS, Changes, Rules, SignedPolicy
from hybridproxy.tables.predicates import columns_in


class Fence:
    def __init__(self, definition: Definition, rules: Rules, creates_policies: bool) -> None:
        """`creates_policies` is the same for all replicas, since they have the same objects."""
        self.rules, self._definition, self._creates_policies = rules, definition, creates_policies
        self._accounts = rules.accounts
        self._denied: list[str] = []  # the users who may read no column
        self._closed: dict[str, list[str]] = {}  # the other users who may not read each column
        names = [column.name for column in definition.columns]
        for user in sorted(each for each in rules.uneven() if not each.is_role):
            if granted := self._accounts.readable(user, definition.segments[0].table, names):
                for name in (name for name in names if name not in granted):
                    self._closed.setdefault(name, []).append(user.name)
            else:
                self._denied.append(user.name)

    @property
    def is_needed(self) -> bool:
        """Whether the table is fenced. With policies of ours, the guard can keep users out."""
        keeps_out = bool(self._denied) and not self._creates_policies
        return bool(self._policy_sets or self._closed) or keeps_out

    @property
    def digest(self) -> str:
        return digest(self.of_lake_views([]), self.copied)

    @functools.cached_property
    def copied(self) -> list[SignedPolicy]:
        """The policies of which the views over the lake carry copies."""
        definition = self._definition
        if not self._creates_policies or not self._policy_sets:
            return []
        policies = self._policy_sets[-1]
        # A view's policies see its columns as the caller does.
        if any(columns_in(row.policy.condition or "") & self._closed.keys() for row in policies):
            return []
        # ClickHouse would let any other permissive policy of a view add to the copies.
        carriers = [segment.view for segment in definition.segments if segment.iceberg]
        if _reads_unfiltered(definition):
            carriers.append(definition.view)
        if any(row not in policies for view in carriers for row in self.rules.policies_on(view)):
            return []
        return policies

    @property
    def copies_to_hybrid_view(self) -> bool:
        """It needs them too where a policy of the whole database would filter it alone."""
        definition, present = self._definition, self.rules.policies_on(self._definition.view)
        if any(row not in self.copied for row in present):
            return False
        return bool(present) or _reads_unfiltered(definition)

    def guard_view(self) -> str:
        """What follows the guard's name in CREATE VIEW."""
        security = "DEFINER = CURRENT_USER SQL SECURITY DEFINER"
        return f"(open UInt8) {security} AS ({self._check(self.rules.changes())})"

    def of_lake_views(self, views: Sequence[TableName]) -> RowFilter:
        """For the views over the lake of a fenced table."""
        check = self._check(self.rules.changes(self._named_roles(), self.copied, views))
        columns = {
            column.name: self._closed_column(column)
            for column in self._definition.columns
            if column.name in self._closed
        }
        return RowFilter(" AND ".join([f"({check})", *self._conditions()]), columns)

    def of_hybrid_view(self, definition: Definition) -> str:
        """A condition for each of its branches."""
        if definition.guard:  # also for a replica that has our objects but not our policies
            return asking(definition.guard)
        return " AND ".join(self._conditions()) if _reads_unfiltered(definition) else ""

    @functools.cached_property
    def _policy_sets(self) -> list[list[SignedPolicy]]:
        """A row must pass those of a Distributed table, and then those of its local table."""
        sets: dict[str, list[SignedPolicy]] = {}
        for table in self._definition.hot_tables:
            if rows := self.rules.policies_on(table):
                meaning = sorted((row.policy.condition, row.recipients_sign) for row in rows)
                sets[digest(meaning)] = rows
        return list(sets.values())

    @property
    def _uncopied(self) -> list[list[Policy]]:
        return [[row.policy for row in rows] for rows in self._policy_sets if rows != self.copied]

    def _check(self, changes: Changes) -> str:
        """A SELECT that gives 1, or fails."""
        name = self._definition.name
        message = (
            f"{RIGHTS_CHANGED} {name} was published, so its cold rows are closed. "
            "They open as soon as hybridproxy serve or hybridproxy maintain runs"
        )
        checks = [f"throwIf({changes.condition}, {literal(message)}) = 0"]
        if self._denied:
            table = self._definition.segments[0].table
            checks.append(self._refusal(_is_one_of(self._denied), f"you may not read {table}"))
        return f"SELECT {' AND '.join(checks)} AS open {changes.rest}"

    def _closed_column(self, column: Column) -> str:
        """It fails only in a query that reads the column."""
        name = identifier(column.name)
        refusal = self._refusal(
            _is_one_of(self._closed[column.name]), f"you may not read the column {column.name}"
        )
        return f"arrayElement([{name}], toUInt8({refusal}))"

    def _named_roles(self) -> set[str]:
        """The names in the policies that are not copied. Any of them may be a role's."""
        return {name for each in self._uncopied for p in each for name in (*p.to, *p.excepted)}

    def _conditions(self) -> list[str]:
        """In place of the policies that are not copied. They are exact for policies that name
        users. A view cannot tell its caller's enabled roles, so it refuses those who hold one."""
        terms = [term for policies in self._uncopied for term in self._imitation(policies)]
        if holders := self._holders(self._named_roles()):
            why = "a row policy names one of your roles, and could not be copied"
            if not self._creates_policies:
                database = readable(self._definition.name.database)
                user = readable(self.rules.own_user)
                why += f". Run: GRANT {POLICY_RIGHTS} ON {database}.* TO {user}"
            terms.insert(0, f"(SELECT {self._refusal(_is_one_of(holders), why)})")
        if terms and "system.role_grants" in self.rules.unreadable:
            user = self.rules.own_user
            why = f"run: GRANT SELECT ON system.role_grants TO {readable(user)}"
            terms.insert(0, f"(SELECT {self._refusal(f'NOT {_is_one_of([user])}', why)})")
        return terms

    def _holders(self, roles: Collection[str]) -> list[str]:
        found = self._accounts.with_holders(Grantee(name, is_role=True) for name in roles)
        return sorted(each.name for each in found if not each.is_role)

    def _imitation(self, policies: Sequence[Policy]) -> list[str]:
        permissive = [policy for policy in policies if not policy.restrictive]
        unlisted = f"NOT ({' OR '.join(['0', *map(_applies, permissive)])})"
        permitted = [f"({_applies(p)} AND ({p.condition}\n))" for p in permissive]
        terms = [f"({' OR '.join([*permitted, unlisted])})"]
        terms += [f"(NOT {_applies(p)} OR ({p.condition}\n))" for p in policies if p.restrictive]
        # A server may hide all rows from those whom no permissive policy names. That it does not
        # is known only if the proxy's account, which sees every row, is one of them.
        own = {each.name for each in self._accounts.with_roles([Grantee(self.rules.own_user)])}
        if any(policy.applies_to(own) for policy in permissive):
            stranger = f"{unlisted} AND NOT {_is_one_of([self.rules.own_user])}"
            terms.append(f"(SELECT {self._refusal(stranger, 'no row policy names you')})")
        return terms

    def _refusal(self, condition: str, why: str) -> str:
        message = f"The cold rows of {self._definition.name} are closed: {why}"
        return f"throwIf({condition}, {literal(message)}) = 0"


def asking(guard: TableName) -> str:
    """A condition that is true, or fails. So it does if a filter hides the guard's row."""
    return (
        f"(SELECT throwIf(ifNull(sum(open), 0) != 1, 'The guard gave no row') = 0 FROM {guard.sql})"
    )


def _reads_unfiltered(definition: Definition) -> bool:
    """Whether the hybrid view reads rows to which no segment applies the table's policies."""
    has_other_table = any(not segment.iceberg for segment in definition.segments[1:])
    return definition.definer or (definition.in_place and has_other_table)


def _applies(policy: Policy) -> str:
    listed = "1" if policy.to_all else _is_one_of(policy.to)
    return f"({listed} AND NOT {_is_one_of(policy.excepted)})"


def _is_one_of(users: Iterable[str]) -> str:
    return f"({among('currentUser()', sorted(users))})"
