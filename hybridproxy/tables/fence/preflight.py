"""What must be granted before rows leave the hot table, so that nobody gains or loses any."""

from __future__ import annotations

import contextlib

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.sql.quote import among, readable
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.fence.accounts import Accounts
from hybridproxy.tables.fence.fence import Fence
from hybridproxy.tables.fence.rules import POLICY_RIGHTS, Rules, read_rules, stores_policies
from hybridproxy.tables.validate.coverage import key_columns

_MANAGERS = (
    "SELECT count() FROM system.grants WHERE NOT is_partial_revoke AND "
    f"{among('toString(access_type)', ['ALL', 'ACCESS MANAGEMENT', 'CREATE ROW POLICY'])}"
)


async def check_access(deployment: Deployment, definition: Definition) -> None:
    """Raises TableError with the statements to run."""
    if any(segment.iceberg for segment in definition.segments):
        for replica in deployment.replicas_of(definition.name).awake:
            with contextlib.suppress(UnreachableError):  # it serves nobody meanwhile
                await _check_replica(replica, definition)


async def _check_replica(clickhouse: ClickHouse, definition: Definition) -> None:
    rules = await read_rules(clickhouse, definition)
    if grants := await _lacking_for_us(clickhouse, definition, rules):
        problem = "the table's row policies and grants could not be upheld for cold rows."
    elif grants := lacking_for_readers(definition, rules.accounts):
        problem = (
            "some who may read it could not read its cold rows. These grants open no row that "
            "the table itself does not."
        )
        if any(grant.startswith("GRANT SELECT(") for grant in grants):
            problem += " But every query needs the columns that tell hot rows from cold ones."
    else:
        return
    statements = "".join(f"\n{grant};" for grant in grants)
    raise TableError(definition.name, f"{problem} On {clickhouse.url}, run:{statements}")


def lacking_for_readers(definition: Definition, accounts: Accounts) -> list[str]:
    """The grants without which a reader of a table in place would be refused its cold rows."""
    if not definition.in_place:
        return []  # whoever reads the hybrid name needed its segments all along
    table, columns = definition.name, [column.name for column in definition.columns]
    keys = [column.name for column in key_columns(definition, definition.predicates().values())]
    # One name stands for each kind of object, since their endings change with every move.
    objects = {definition.view.readable: definition.view}
    for view in (segment.view for segment in definition.segments if segment.iceberg):
        objects[f"{view.readable}*"] = view._replace(name=f"{view.name}__any")
    statements = []
    for grantee in accounts.grantees:
        if not accounts.granted(grantee, table, columns):
            continue
        own, name = accounts.readable(grantee, table, columns), readable(grantee.name)
        if hidden := [key for key in keys if key not in own]:
            listed = ", ".join(map(readable, hidden))
            statements.append(f"GRANT SELECT({listed}) ON {table.readable} TO {name}")
        lacking = [
            f"SELECT ON {pattern}"
            for pattern, example in objects.items()
            if accounts.readable(grantee, example, columns) != set(columns)
        ]
        if lacking:
            statements.append(f"GRANT {', '.join(lacking)} TO {name}")
    return statements


async def _lacking_for_us(
    clickhouse: ClickHouse, definition: Definition, rules: Rules
) -> list[str]:
    user = readable(rules.own_user)
    if rules.unreadable:
        return [f"GRANT SELECT ON {table} TO {user}" for table in sorted(rules.unreadable)]
    if rules.may_create_policies or not await stores_policies(clickhouse):
        return []
    # Where no account can create a policy, an open table does without ours.
    is_fenced = Fence(definition, rules, creates_policies=False).is_needed
    if not is_fenced and not await clickhouse.value(_MANAGERS, QUIET):
        return []
    return [f"GRANT {POLICY_RIGHTS} ON {readable(definition.name.database)}.* TO {user}"]
