"""The row policies that hybridproxy puts on its own objects. Their names tell whose they are."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import TableName, digest
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.tables.access import OWN_POLICY_PREFIX, POLICY_COLUMNS, Policy

OwnPolicies = dict[tuple[TableName, str], Policy]  # by object and short name


async def read_own(clickhouse: ClickHouse, owner: TableName) -> OwnPolicies:
    try:
        rows = await clickhouse.rows(
            f"SELECT short_name, {POLICY_COLUMNS} FROM system.row_policies "
            f"WHERE startsWith(short_name, {literal(_prefix(owner))})",
            QUIET,
        )
    except ClickHouseError as error:
        if not is_denied(error):
            raise
        return {}
    return {(TableName(*row[:2]), name): Policy(*row) for name, *row in rows}


def on(owner: TableName, table: TableName, policies: Iterable[Policy]) -> OwnPolicies:
    """Copies of them for one object. ClickHouse rewords a condition, so the name stands for it."""
    copies: OwnPolicies = {}
    for policy in policies:
        name = base = f"{_prefix(owner)}{digest(*policy)[:12]}"
        while (table, name) in copies:  # two policies may say the same
            name = f"{base}-{len(copies)}"
        copies[table, name] = policy._replace(database=table.database, table=table.name)
    return copies


def restriction(condition: str, excepted: Collection[str] = (), *, alone: bool) -> list[Policy]:
    """For all accounts. If it stands alone it needs a permissive policy beside it, without which
    some servers show no row."""
    policies = [Policy("", "", condition, True, True, [], sorted(excepted))]
    if alone:
        policies.append(Policy("", "", "1", False, True, [], []))
    return policies


def creations(wanted: OwnPolicies, present: OwnPolicies) -> list[str]:
    """The statements for those that are missing, or that no longer apply to the right accounts."""
    places: dict[tuple[str, str], list[TableName]] = {}
    for (table, name), policy in wanted.items():
        found = present.get((table, name))
        if not found or _recipients(found) != _recipients(policy):
            kind = "RESTRICTIVE" if policy.restrictive else "PERMISSIVE"
            clauses = f"USING ({policy.condition}\n) AS {kind} TO {_recipients(policy)}"
            places.setdefault((name, clauses), []).append(table)
    return [
        f"CREATE ROW POLICY OR REPLACE {_listed((table, name) for table in tables)} {clauses}"
        for (name, clauses), tables in places.items()
    ]


def removal(policies: Iterable[tuple[TableName, str]]) -> str:
    return f"DROP ROW POLICY IF EXISTS {_listed(policies)}"


def _prefix(owner: TableName) -> str:
    return f"{OWN_POLICY_PREFIX}{digest(*owner)[:8]}-"


def _listed(policies: Iterable[tuple[TableName, str]]) -> str:
    return ", ".join(f"{identifier(name)} ON {table.sql}" for table, name in policies)


def _recipients(policy: Policy) -> str:
    listed = "ALL" if policy.to_all else ", ".join(map(identifier, sorted(policy.to))) or "NONE"
    excepted = ", ".join(map(identifier, sorted(policy.excepted)))
    return f"{listed} EXCEPT {excepted}" if excepted else listed
