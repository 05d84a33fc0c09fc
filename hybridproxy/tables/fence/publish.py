"""Puts a table's fences on its replicas, ahead of the objects that they are for."""

from __future__ import annotations

from collections.abc import Sequence

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.model import TableName, digest
from hybridproxy.sql.quote import literal, readable
from hybridproxy.tables.access import policies_digest
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.fence import own_policies
from hybridproxy.tables.fence.fence import Fence, asking
from hybridproxy.tables.fence.own_policies import OwnPolicies
from hybridproxy.tables.fence.row_filter import RowFilter
from hybridproxy.tables.fence.rules import read_rules


class Fences:
    """Each replica has accounts and policies of its own, and so a fence of its own."""

    def __init__(self) -> None:
        self._fences: dict[ReplicaObjects, Fence] = {}

    async def resolve(self, draft: Definition, replicas: Sequence[ReplicaObjects]) -> Definition:
        """Read the rules, and give the definition the objects that they call for."""
        lakes = [segment for segment in draft.segments if segment.iceberg]
        if not lakes:
            return draft.but(policies="", guard=None, has_policies=False)
        rules = {replica: await read_rules(replica.clickhouse, draft) for replica in replicas}
        unreadable = {table for each in rules.values() for table in each.unreadable}
        if any(segment.access for segment in lakes) and unreadable - {"system.role_grants"}:
            user = readable(replicas[0].clickhouse.user)
            grants = "".join(f"\nGRANT SELECT ON {name} TO {user};" for name in sorted(unreadable))
            raise TableError(draft.name, f"its access rules can no longer be read. Run:{grants}")
        sees_policies = "system.row_policies" not in unreadable
        has_policies = sees_policies and all(each.may_create_policies for each in rules.values())
        self._fences = {
            replica: Fence(draft, each, has_policies) for replica, each in rules.items()
        }
        is_fenced = any(fence.is_needed for fence in self._fences.values())
        access = digest(sorted({f.digest for f in self._fences.values()})) if is_fenced else ""
        digests = {
            policies_digest((row.policy for row in each.policies), draft.hot_tables)
            for each in rules.values()
        }
        guard = lakes[0].view._replace(name=f"{lakes[0].view.name}__access")
        return draft.but(
            segments=tuple(
                s.but(access=access, closed_reader=is_fenced and has_policies) if s.iceberg else s
                for s in draft.segments
            ),
            policies=" ".join(sorted(digests)),
            guard=guard if sees_policies and not is_fenced else None,
            has_policies=has_policies,
        )

    async def put(self, replica: ReplicaObjects, definition: Definition) -> None:
        """The guard, and the policies of the objects that exist or are about to."""
        if not (fence := self._fences.get(replica)):
            return
        if definition.guard:
            body = fence.guard_view()
            await replica.put("VIEW", definition.guard, body, {"guard": digest(body)})
        if not definition.has_policies:
            return
        present, wanted = await replica.own_policies(), OwnPolicies()
        tables, views = _over_the_lake(replica, definition)
        for table in tables:
            wanted |= self._on_table(replica, definition, table, present)
        if fence.copied and fence.copies_to_hybrid_view:
            views.add(definition.view)
        for view in sorted(views):
            wanted |= own_policies.on(definition.name, view, (row.policy for row in fence.copied))
        await replica.put_policies(wanted)
        # A mover guards a rollup before it builds it, and holds no lock of ours meanwhile.
        await replica.drop_policies(
            (table, name)
            for table, name in present
            if (table, name) not in wanted
            and (table in replica.inventory or "__rollup__" not in table.name)
        )

    async def put_on_reader(
        self, replica: ReplicaObjects, definition: Definition, reader: TableName
    ) -> None:
        """For one that the definition does not name."""
        if definition.has_policies:
            present = await replica.own_policies()
            await replica.put_policies(self._on_table(replica, definition, reader, present))

    def of_lake_views(self, replica: ReplicaObjects, segment: SegmentDefinition) -> RowFilter:
        if not segment.access:
            return RowFilter()
        return self._fences[replica].of_lake_views(_views_of(segment))

    def of_hybrid_view(self, replica: ReplicaObjects, definition: Definition) -> str:
        fence = self._fences.get(replica)
        return fence.of_hybrid_view(definition) if fence else ""

    def _on_table(
        self,
        replica: ReplicaObjects,
        definition: Definition,
        table: TableName,
        present: OwnPolicies,
    ) -> OwnPolicies:
        rules = self._fences[replica].rules
        alone = all(row.policy.table != table.name for row in rules.policies_on(table))
        if definition.guard:
            policies = own_policies.restriction(asking(definition.guard), alone=alone)
        else:
            # A view reads as the account that made it, and a mover may have another than a proxy.
            definers = {rules.own_user}
            for (name, _), policy in present.items():
                definers.update(policy.excepted if name == table else ())
            message = literal(f"Read {definition.view}, which applies the table's access rules")
            closed = f"(SELECT throwIf(1, {message}))"
            policies = own_policies.restriction(closed, definers, alone=alone)
        return own_policies.on(definition.name, table, policies)


async def guard_rollup(clickhouse: ClickHouse, definition: Definition, rollup: TableName) -> None:
    """Before it is built, so that it is never open to more than the hot table is."""
    if definition.guard and definition.has_policies:
        policies = own_policies.restriction(asking(definition.guard), alone=True)
        for statement in own_policies.creations(
            own_policies.on(definition.name, rollup, policies), {}
        ):
            await clickhouse.execute(statement)


def _views_of(segment: SegmentDefinition) -> list[TableName]:
    return [name for name in (segment.relation, segment.late_view) if name]


def _over_the_lake(
    replica: ReplicaObjects, definition: Definition
) -> tuple[list[TableName], set[TableName]]:
    """The tables that give cold rows, and the views of them that run with the proxy's rights."""
    lakes = [segment for segment in definition.segments if segment.iceberg]
    tables = {segment.reader for segment in lakes}
    views = {view for segment in lakes for view in _views_of(segment)}
    for name in replica.inventory:
        if replica.holds_cold_rows(name):
            tables.add(name)
        elif "access" in replica.mark(name):
            views.add(name)
    return sorted(tables), views
