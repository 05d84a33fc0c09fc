"""A Replicated table that is tiered in place, by a file that names its first server alone."""

import contextlib
from dataclasses import dataclass

from tests.mover.tiering import DAYS, Tiering


@dataclass
class Replicated(Tiering):
    """Each has a database of its own. With `cluster`, a Distributed table stands in front."""

    cluster: str = ""
    in_replicated_database: bool = False

    def create(self):
        database, first = self.stem, self.nodes[0]
        self.name = self.hot = f"{database}.events"
        self.local = f"{self.name}_local" if self.cluster else self.name
        self.view, self.plain = f"{self.name}__all", f"default.{self.stem}"
        self.shards, self.sql = self.nodes, first.sql
        engine, everywhere = "Atomic", "ON CLUSTER main"
        if self.in_replicated_database:
            engine, everywhere = f"Replicated('/{database}', '{{shard}}', '{{replica}}')", ""
        self.sql(f"CREATE DATABASE {database} ON CLUSTER main ENGINE = {engine}")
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
        """One replica stops its FETCHES, or PULLING REPLICATION LOG."""
        self.nodes[on].sql(f"SYSTEM STOP {what} {self.local}")
        try:
            yield
        finally:
            self.nodes[on].sql(f"SYSTEM START {what} {self.local}")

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
