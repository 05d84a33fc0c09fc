"""A Replicated table that is tiered in place, by a file that names its first server alone."""

import asyncio
import contextlib
import re
from dataclasses import dataclass

import pytest

from tests.mover.tiering import DAYS, Tiering

NUMBERED = "enable_block_number_column = 1"


@contextlib.contextmanager
def just_before(owner, name, happening):
    """Something happens once, as a command that runs in this process comes to that step."""
    step = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:

        async def interrupted(*arguments, **named):
            patch.undo()
            await asyncio.to_thread(happening)
            return await step(*arguments, **named)

        patch.setattr(owner, name, interrupted)
        yield
        assert getattr(owner, name) is step, f"The command did not come to {name}."


@dataclass
class Replicated(Tiering):
    """Each has a database of its own. With `cluster`, a Distributed table stands in front."""

    cluster: str = ""
    in_replicated_database: bool = False

    @property
    def database_engine(self):
        if self.in_replicated_database:
            return f"Replicated('/{self.stem}', '{{shard}}', '{{replica}}')"
        return "Atomic"

    def create(self):
        database, first = self.stem, self.nodes[0]
        self.name = self.hot = f"{database}.events"
        self.local = f"{self.name}_local" if self.cluster else self.name
        self.view, self.plain = f"{self.name}__all", f"default.{self.stem}"
        self.shards, self.sql = self.nodes, first.sql
        everywhere = "" if self.in_replicated_database else "ON CLUSTER main"
        self.sql(f"CREATE DATABASE {database} ON CLUSTER main ENGINE = {self.database_engine}")
        self.sql(
            f"CREATE TABLE {self.local} {everywhere} ({self.columns}) "
            f"ENGINE = Replicated{self.engine}"
        )
        if self.cluster:
            front = f"Distributed(main, {database}, events_local, id)"
            self.sql(f"CREATE TABLE {self.name} {everywhere} AS {self.local} ENGINE = {front}")
        self.sql(f"CREATE TABLE {self.plain} ({self.columns}) ENGINE = {self.engine}")
        return self.with_files()

    def drop(self):
        if self.nodes[0].keeper.process.poll() is not None:  # a DROP would wait for it for ever
            return
        for node in self.nodes:
            node.request(f"DROP DATABASE IF EXISTS {self.stem} SYNC")

    def fill(self, select=DAYS):
        self.add(select)
        self.sync()
        return self

    def add(self, rows, on=0):
        """Through one server. Equal inserts are not dropped as duplicates."""
        settings = {"async_insert": "0", "insert_deduplicate": "0"}
        statement = f"INSERT INTO {self.name} {rows}"
        self.nodes[on].sql(statement, distributed_foreground_insert="1", **settings)
        self.sql(f"INSERT INTO {self.plain} {rows}", **settings)

    def sync(self):
        self.on_shards(f"SYSTEM SYNC REPLICA {self.local} LIGHTWEIGHT")

    @contextlib.contextmanager
    def without(self, what, on):
        """One replica stops its FETCHES, its REPLICATED SENDS or PULLING REPLICATION LOG."""
        self.nodes[on].sql(f"SYSTEM STOP {what} {self.local}")
        try:
            yield
        finally:
            self.nodes[on].sql(f"SYSTEM START {what} {self.local}")

    def replicate(self, on, name, replica, settings=""):
        """Create a further replica of the first server's table."""
        ours = f"database = '{self.stem}' AND table = '{self.local.partition('.')[2]}'"
        path = self.sql(f"SELECT zookeeper_path FROM system.replicas WHERE {ours}").strip()
        kind, own, keys = re.fullmatch(r"(\w+)(?:\((.*?)\))? (.*)", self.engine).groups()
        arguments = ", ".join(filter(None, [f"'{path}'", f"'{replica}'", own]))
        if settings:
            keys += f"{',' if ' SETTINGS ' in keys else ' SETTINGS'} {settings}"
        engine = f"Replicated{kind}({arguments}) {keys}"
        self.nodes[on].sql(f"CREATE TABLE {name} ({self.columns}) ENGINE = {engine}")

    def on_each(self, select):
        return [node.sql(select).strip() for node in self.nodes]

    def assert_right_everywhere(self):
        self.sync()
        select = "SELECT count(), sum(cityHash64(*)) FROM {} SETTINGS final = 1"
        expected = self.sql(select.format(self.plain)).strip()
        assert self.on_each(select.format(self.view)) == [expected] * len(self.nodes)

    def assert_freed_everywhere(self, watermark):
        cold = f"SELECT count() FROM {self.local} WHERE day < '{watermark}'"
        detached = f"SELECT count() FROM system.detached_parts WHERE database = '{self.stem}'"
        assert {*self.on_each(cold), *self.on_each(detached)} == {"0"}
