"""What hybridproxy has created on one replica. Each object is marked by its comment."""

from __future__ import annotations

import asyncio
import functools
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from hybridproxy.clickhouse.cache_table import drop_cache_table
from hybridproxy.clickhouse.capabilities import capabilities_of
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, Code, is_denied
from hybridproxy.clickhouse.lock import Lock
from hybridproxy.clickhouse.servers import SERVER_NAME
from hybridproxy.clickhouse.sessions import in_turn
from hybridproxy.clickhouse.settings import QUIET, S3_RETRIES
from hybridproxy.model import TableName, digest
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.quote import literal
from hybridproxy.tables.ddl.marks import MARK, Mark
from hybridproxy.tables.definition import Definition, newest
from hybridproxy.tables.errors import ForeignObjectError, OvertakenError, TableError
from hybridproxy.tables.fence import own_policies
from hybridproxy.tables.fence.own_policies import OwnPolicies

_WRITTEN_MARK = f" COMMENT ('{MARK}.*')$"
# system.tables leaves the comment of an Iceberg table out, but its CREATE statement has it.
_COMMENT = f"if(comment != '', comment, extract(create_table_query, {literal(_WRITTEN_MARK)}))"
_SWITCH_ATTEMPTS = 5
_DDL_SETTINGS = {
    "iceberg_delete_data_on_drop": "0",
    "s3_retry_attempts": S3_RETRIES,  # a table keeps those of the request that created it
    "max_table_size_to_drop": "0",  # local columns can be large
    "flatten_nested": "0",  # the columns are declared as DESCRIBE gave them
    "max_query_size": str(2**26),
    "max_ast_elements": str(2**22),
    # In a Replicated database. A replica that is down catches up by itself.
    "distributed_ddl_output_mode": "none_only_active",
    "distributed_ddl_task_timeout": "60",
}


@dataclass(frozen=True)
class Object:
    """A table or view in ClickHouse, ours or not."""

    name: TableName
    engine: str
    comment: str
    text_hash: int  # of its CREATE statement: changes with each ALTER of its columns
    created_at: float = field(default=0, compare=False)  # or last altered

    @functools.cached_property
    def _stored(self) -> Mapping[str, Any]:
        """The JSON in its comment, if that is one of ours."""
        text = unquote(self.comment) if self.comment.startswith(f"'{MARK}") else self.comment
        try:
            stored = json.loads(text[len(MARK) :]) if text.startswith(MARK) else {}
        except ValueError:
            return {}
        return stored if isinstance(stored, dict) else {}

    @functools.cached_property
    def mark(self) -> Mark | None:
        """None unless it is ours, and no hybrid view."""
        try:
            mark = Mark.model_validate(self._stored)
        except ValidationError:
            return None
        return mark if mark.name == self.name else None

    @property
    def is_hybrid_view(self) -> bool:
        database, name = self.name
        names = [[database, name], [database, name.removesuffix("__all")]]
        return "segments" in self._stored and self._stored.get("name") in names

    @property
    def is_ours(self) -> bool:
        return bool(self.mark) or self.is_hybrid_view

    @functools.cached_property
    def definition(self) -> Definition | None:
        if not self.is_hybrid_view:
            return None
        try:
            return Definition.model_validate(self._stored)
        except ValidationError:
            problem = "was published by a newer hybridproxy. Upgrade this one."
            raise TableError(self.name, problem) from None


Inventory = dict[TableName, Object]


def definition_in(inventory: Inventory, name: TableName) -> Definition | None:
    """It is under the name itself, or under NAME__all."""
    found = (inventory[view].definition for view in (name, name.all_rows) if view in inventory)
    return newest((each for each in found if each and each.name == name), None)


def check_names(inventory: Inventory, draft: Definition, url: str) -> None:
    """Raises unless the hybrid view's name is free or ours, and a table in place is a table."""

    def is_hybrid_view(name: TableName) -> bool:
        definition = inventory[name].definition if name in inventory else None
        return definition is not None and definition.name == draft.name

    if draft.view in inventory and not is_hybrid_view(draft.view):
        raise foreign(draft.name, inventory[draft.view], url)
    if draft.in_place and is_hybrid_view(draft.name):
        hot = (definition_in(inventory, draft.name) or draft).segments[0].table
        problem = (
            "is the published view, so it cannot be its own source. To tier the hot table under "
            f"this name, run: RENAME TABLE {draft.name.sql} TO {draft.view.sql}, "
            f"{hot.sql} TO {draft.name.sql}"
        )
        raise TableError(draft.name, problem, "segments", 0, "source")


async def survey(
    clickhouse: ClickHouse,
    hybrid_names: Collection[TableName],
    others: Collection[TableName] = (),
    settings: Mapping[str, str] = QUIET,
) -> Inventory:
    """The hybrid views, the objects named after them, and `others`."""
    names = {*hybrid_names, *others}
    databases = ", ".join(sorted({literal(name.database) for name in names})) or "''"
    exact = ", ".join(sorted({literal(name.name) for name in names})) or "''"
    beside = "".join(f" OR startsWith(name, {literal(n.name + '__')})" for n in hybrid_names)
    ours = f"FROM system.tables WHERE database IN ({databases}) AND (name IN ({exact}){beside})"
    changed_at = "toUInt32(metadata_modification_time)"
    # Printing a view's CREATE statement is slow, and a view changes only by being replaced.
    rows = await clickhouse.rows(
        f"SELECT database, name, engine, {_COMMENT}, cityHash64(uuid, create_table_query), "
        f"{changed_at} {ours} AND engine != 'View' UNION ALL SELECT database, name, engine, "
        f"comment, cityHash64(uuid, {changed_at}), {changed_at} {ours} AND engine = 'View'",
        settings,
    )
    found = (Object(TableName(*row[:2]), *row[2:]) for row in rows)
    return {each.name: each for each in found}


class ReplicaObjects:
    """Creates and drops one hybrid table's objects on one replica, under its publishing lock."""

    def __init__(self, clickhouse: ClickHouse, owner: TableName, lock: Lock) -> None:
        self.clickhouse, self.owner, self._lock = clickhouse, owner, lock
        self.inventory: Inventory = {}
        self.shared_database = ""  # the Keeper path of the database, if it is a Replicated one
        self.is_follower = False  # its tables and views come from another replica's statements
        self._server = ""
        self._policies: OwnPolicies | None = None
        # One id for all, so that a killed publisher's last statement ends before ours begin.
        self._in_turn = {"query_id": f"hybridproxy-ddl-{digest(owner)}"}

    async def open(self) -> None:
        database = (
            "SELECT extract(engine_full, '''([^'']*)''') FROM system.databases "
            f"WHERE name = {literal(self.owner.database)} AND engine = 'Replicated'"
        )
        found = await self._run(
            f"SELECT {SERVER_NAME}, ifNull(({database}), '') FORMAT TSVRaw", QUIET
        )
        self._server, self.shared_database = found.decode().removesuffix("\n").split("\t", 1)
        await drop_cache_table(self.clickhouse)
        self.inventory = await survey(self.clickhouse, [self.owner])

    @property
    def published(self) -> Definition | None:
        return definition_in(self.inventory, self.owner)

    def mark(self, name: TableName) -> Mark | None:
        """None unless the object exists and was made for this hybrid table."""
        mark = self.inventory[name].mark if name in self.inventory else None
        return mark if mark and mark.owner == self.owner else None

    def marks(self) -> list[Mark]:
        return [mark for name in self.inventory if (mark := self.mark(name))]

    def owned(self) -> list[TableName]:
        """All that was published for this hybrid table, the hybrid view last."""
        views = filter(self.holds_definition, self.inventory)
        return [*(mark.name for mark in self.marks()), *views]

    def is_foreign(self, name: TableName) -> bool:
        return name in self.inventory and not self.mark(name)

    async def put(self, kind: str, mark: Mark, body: str, anew: bool = False) -> None:
        """Create a TABLE or VIEW, unless it is there with this mark already."""
        name = mark.name
        if self.is_foreign(name):
            raise foreign(self.owner, self.inventory[name], self.clickhouse.url)
        if anew or self.mark(name) != mark:
            await self._create(kind, name, body, mark.comment)

    async def switch(self, definition: Definition, body: str) -> None:
        """Replace the hybrid view. From this statement on, the definition is published here.

        It is a compare-and-swap, since the lock can be lost unnoticed. All who would publish this
        serial open the same session with their look at the view. The first statement closes it,
        and the others demand it.
        """
        name = digest(self.owner, self._server, definition.serial)
        session = {"session_id": f"hybridproxy-switch-{name}", "session_timeout": "20"}
        once = {**session, "session_check": "1", "close_session": "1"}
        comment = MARK + definition.model_dump_json()
        for _ in range(_SWITCH_ATTEMPTS):
            await self._refuse_newer(definition, session)
            try:
                if self.is_follower:  # a rival may have chosen this one to send its statement
                    await self._run("SELECT 1", {**QUIET, **once})
                await self._create("VIEW", definition.view, body, comment, once)
                return
            except ClickHouseError as error:
                if error.code not in (Code.SESSION_NOT_FOUND, Code.SESSION_IS_LOCKED):
                    raise
        raise OvertakenError(self.owner)

    async def _refuse_newer(self, definition: Definition, session: Mapping[str, str]) -> None:
        view = definition.view
        look = f"SELECT comment FROM system.tables WHERE {view.condition()} FORMAT RawBLOB"
        comment = await in_turn(lambda: self._run(look, {**QUIET, **session}))
        found = Object(view, "View", comment.decode(errors="replace"), 0).definition
        is_news = found not in (definition, self.published)
        if found and is_news and found.serial >= definition.serial:
            raise OvertakenError(self.owner)

    async def _create(
        self, kind: str, name: TableName, body: str, comment: str, session: Mapping[str, str] = {}
    ) -> None:
        verb = "CREATE OR REPLACE" if name in self.inventory else "CREATE"
        await self._change(f"{verb} {kind} {name.sql} {body} COMMENT {literal(comment)}", session)
        self.inventory[name] = Object(name, "View" if kind == "VIEW" else "", comment, 0)

    def holds_definition(self, name: TableName) -> bool:
        found = self.inventory[name].definition if name in self.inventory else None
        return found is not None and found.name == self.owner

    async def own_policies(self) -> OwnPolicies:
        """The row policies that were made for this hybrid table's objects."""
        if self._policies is None:
            self._policies = await own_policies.read_own(self.clickhouse, self.owner)
        return dict(self._policies)

    def forget_policies(self) -> None:
        self._policies = None

    async def put_policies(self, wanted: OwnPolicies) -> None:
        present = await self.own_policies()
        for statement in own_policies.creations(wanted, present):
            await self._run(statement, _DDL_SETTINGS)
        self._policies = present | wanted

    async def drop_policies(self, policies: Iterable[tuple[TableName, str]]) -> None:
        if unwanted := set(policies):
            present = await self.own_policies()
            await self._run(own_policies.removal(sorted(unwanted)), _DDL_SETTINGS)
            self._policies = {key: each for key, each in present.items() if key not in unwanted}

    async def drop(self, name: TableName) -> None:
        kind = "VIEW" if self.inventory.pop(name).engine == "View" else "TABLE"
        await self._change(f"DROP {kind} IF EXISTS {name.sql}")
        # ClickHouse keeps a policy when its table goes. With the last object, strays go too.
        is_last = not self.published and not self.marks()
        policies = [key for key in await self.own_policies() if is_last or key[0] == name]
        try:
            await self.drop_policies(policies)
        except ClickHouseError as error:
            if not is_denied(error):
                raise

    async def _change(self, ddl: str, session: Mapping[str, str] = {}) -> None:
        if not self.is_follower:
            await self._run(ddl, {**_DDL_SETTINGS, **session})

    async def _run(self, statement: str, settings: Mapping[str, str]) -> bytes:
        settings = (await capabilities_of(self.clickhouse)).supported(settings)
        while True:
            self._lock.check()
            try:
                return await self.clickhouse.execute(statement, {**settings, **self._in_turn})
            except ClickHouseError as error:
                if error.code != Code.QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING:
                    raise
                await asyncio.sleep(0.02)


def choose_senders(replicas: Iterable[ReplicaObjects]) -> None:
    """A Replicated database passes DDL on, so only the first of its replicas sends any."""
    databases = set()
    for replica in replicas:
        replica.is_follower = replica.shared_database in databases
        if replica.shared_database:
            databases.add(replica.shared_database)


def foreign(owner: TableName, found: Object, url: str) -> ForeignObjectError:
    advice = "Choose another name for the hybrid table, or RENAME that object."
    if found.name == owner and found.engine != "View":
        advice += " To tier that table under its own name, make it the first segment's source."
    return ForeignObjectError(
        owner,
        f"{found.name} already exists on {url} ({found.engine}), and hybridproxy did not create "
        f"it. Nothing was touched. {advice}",
    )
