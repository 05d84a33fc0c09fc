"""Puts a table's fences on its replicas, ahead of the objects that they are for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import TableName, digest
from hybridproxy.sql.quote import literal, readable
from hybridproxy.tables.access import policies_digest
from hybridproxy.tables.ddl.marks import Mark
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.ddl.views import column_list
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.derived.current import is_named_as_derived
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.fence import own_policies
from hybridproxy.tables.fence.fence import Fence, asking
from hybridproxy.tables.fence.own_policies import OwnPolicies
from hybridproxy.tables.fence.row_filter import RowFilter
from hybridproxy.tables.fence.rules import Rules, read_rules
from hybridproxy.tables.validate.visibility import hidden_rows

_ALWAYS = "SELECT 1"


class Fences:
    """Each replica has accounts and policies of its own, and so a fence of its own."""

    def __init__(self) -> None:
        self._fences: dict[ReplicaObjects, Fence] = {}
        self._definers: dict[ReplicaObjects, set[str]] = {}
        self._is_blind = False  # a row policy hides hot rows from the proxy's own account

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
        has_policies = not unreadable and all(each.may_create_policies for each in rules.values())
        self._fences = {
            replica: Fence(draft, each, has_policies) for replica, each in rules.items()
        }
        is_fenced = any(fence.is_needed for fence in self._fences.values())
        self._is_blind = await _is_blind(draft, rules)
        fences = sorted({fence.digest for fence in self._fences.values()})
        access = digest(fences, self._is_blind) if is_fenced else ""
        digests = {
            policies_digest((row.policy for row in each.policies), draft.hot_tables)
            for each in rules.values()
        }
        guard = None
        if sees_policies and not is_fenced:
            texts = sorted({fence.guard_view() for fence in self._fences.values()})
            name = f"{lakes[0].view.name}__access__{digest(texts)[:8]}"
            guard = lakes[0].view._replace(name=name)
        return draft.but(
            segments=tuple(
                s.but(access=access, closed_reader=is_fenced and has_policies) if s.iceberg else s
                for s in draft.segments
            ),
            policies=" ".join(sorted(digests)),
            guard=guard,
            has_policies=has_policies,
        )

    async def put(self, replica: ReplicaObjects, definition: Definition) -> None:
        """The guard, and the policies of the objects that exist or are about to."""
        if not (fence := self._fences.get(replica)):
            return
        if definition.guard:
            body = fence.guard_view()
            mark = Mark(name=definition.guard, owner=definition.name, text=digest(body))
            await replica.put("VIEW", mark, body)
        if not definition.has_policies:
            return
        if not definition.guard:
            await self._find_definers(replica)
        present, wanted = await replica.own_policies(), OwnPolicies()
        tables, views = _over_the_lake(replica, definition)
        for table in tables:
            wanted |= self._on_table(replica, definition, table, present)
        if fence.copied and fence.copies_to_hybrid_view:
            views.add(definition.view)
        for view in sorted(views):
            wanted |= own_policies.on(definition.name, view, (row.policy for row in fence.copied))
        await replica.put_policies(wanted)
        # A mover guards a derived table before it builds it, and holds no lock of ours meanwhile.
        await replica.drop_policies(
            (table, name)
            for table, name in present
            if (table, name) not in wanted
            and (table in replica.inventory or not is_named_as_derived(table.name))
        )

    async def after_views(self, replica: ReplicaObjects, definition: Definition) -> None:
        """Let the views that were just made read the closed tables."""
        is_closed = any(segment.closed_reader for segment in definition.segments)
        if is_closed and len(await self._find_definers(replica)) > 1:
            replica.forget_policies()
            await self.put(replica, definition)

    async def _find_definers(self, replica: ReplicaObjects) -> set[str]:
        """The accounts as which our views read. For one that it keeps in memory or has from LDAP,
        ClickHouse makes a twin, and makes it anew with each view."""
        user = self._fences[replica].rules.own_user
        twin = f"user_name = {literal(user + ':definer')}"
        rows = await replica.clickhouse.rows(
            f"SELECT user_name FROM system.grants WHERE {twin} "
            f"UNION ALL SELECT user_name FROM system.role_grants WHERE {twin}",
            QUIET,
        )
        self._definers[replica] = {user, *(name for [name] in rows)}
        return self._definers[replica]

    def of_lake_views(self, replica: ReplicaObjects, segment: SegmentDefinition) -> RowFilter:
        if not segment.access:
            return RowFilter()
        return self._fences[replica].of_lake_views(_views_of(segment))

    def with_late_rows(self, segment: SegmentDefinition) -> SegmentDefinition:
        """An account that does not see every hot row cannot rule late ones out."""
        if self._is_blind and segment.late_view:
            return segment.but(has_late_rows=_ALWAYS, appended=None)
        return segment

    def late_views(
        self, definition: Definition, segment: SegmentDefinition
    ) -> dict[TableName, str]:
        """Nor can it read them for the caller. So this view, which runs with the caller's rights,
        stands in for the usual one: it fails if the caller has a hot row that may be late."""
        if not self._is_blind or not segment.late_view:
            return {}
        hot, user = definition.hot_tables, next(iter(self._fences.values())).rules.own_user
        message = (
            f"The late rows of {definition.name} cannot be shown, since a row policy hides them "
            f"from the account {user}. Run: CREATE ROW POLICY hybridproxy ON {hot[-1].sql} "
            f"USING 1 TO {readable(user)}"
        )
        late = f"SELECT 1 FROM {hot[0].sql} WHERE {definition.predicates()[segment.name]} LIMIT 1"
        condition = f"(SELECT throwIf(count() > 0, {literal(message)}) = 0 FROM ({late}))"
        if not definition.merging.mode:  # else it stands for the whole segment
            condition = f"NOT {condition}"
        select = f"SELECT {definition.merging.names} FROM {segment.relation.sql} WHERE {condition}"
        columns = column_list(definition.columns + definition.ephemeral, definition.comments)
        return {segment.late_view: f"({columns}) SQL SECURITY INVOKER AS ({select})"}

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
        # The proxy's account can read the lake anyway. A mover may have another than a proxy.
        exempt = set(self._definers.get(replica, [rules.own_user]))
        for (name, _), policy in present.items():
            if name == table:
                exempt.update(policy.excepted)
        message = literal(f"Read {definition.view}, which applies the table's access rules")
        condition = f"(SELECT throwIf(1, {message}))"
        if definition.guard:
            condition = asking(definition.guard)
        policies = own_policies.restriction(condition, exempt, alone=alone)
        return own_policies.on(definition.name, table, policies)


async def guard_derived(clickhouse: ClickHouse, definition: Definition, table: TableName) -> None:
    """Before it is built, so that it is never open to more than the hot table is."""
    if definition.guard and definition.has_policies:
        exempt = [clickhouse.user or "default"]
        policies = own_policies.restriction(asking(definition.guard), exempt, alone=True)
        for statement in own_policies.creations(
            own_policies.on(definition.name, table, policies), {}
        ):
            await clickhouse.execute(statement)


async def _is_blind(draft: Definition, rules: Mapping[ReplicaObjects, Rules]) -> bool:
    for replica, each in rules.items():
        if any(map(each.policies_on, draft.hot_tables)):
            try:
                if await hidden_rows(replica.clickhouse, draft.segments[0].table):
                    return True
            except ClickHouseError:  # a shard is down, say
                return any(segment.has_late_rows == _ALWAYS for segment in draft.segments)
    return False


def _views_of(segment: SegmentDefinition) -> list[TableName]:
    return [name for name in (segment.relation, segment.late_view) if name]


def _over_the_lake(
    replica: ReplicaObjects, definition: Definition
) -> tuple[list[TableName], set[TableName]]:
    """The tables that give cold rows, and the views of them that run with the proxy's rights."""
    lakes = [segment for segment in definition.segments if segment.iceberg]
    tables = {segment.reader for segment in lakes}
    views = {view for segment in lakes for view in _views_of(segment)}
    for mark in replica.marks():
        if mark.holds_cold_rows:
            tables.add(mark.name)
        elif mark.access:
            views.add(mark.name)
    return sorted(tables), views
