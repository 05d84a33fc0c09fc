"""A hybrid table under test, beside a plain table that gets the same inserts."""

import asyncio
import contextlib
import itertools
import threading
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from click.testing import CliRunner
from pyiceberg.catalog import load_catalog

from hybridproxy.cli import main
from hybridproxy.clickhouse import mutation_queue, replication
from hybridproxy.config.load import load
from hybridproxy.mover.move.run import move
from hybridproxy.mover.progress import Progress
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher
from tests.support.proxy import write_config
from tests.support.query_log import flush_log

PASSWORD = "pass'word-of-the-keeper"
KEEPER = f"<keeper><password>{PASSWORD}</password><networks><ip>127.0.0.1</ip></networks></keeper>"
DAYS = (
    "SELECT toDate('2025-01-01') + intDiv(number, 10), number, toString(number) FROM numbers(1200)"
)
# For tests of plans. With less, a busy machine makes the definition stale, and the view answers.
STEADY = {"trim_grace": "6s"}
_numbers = itertools.count()


def slow(*values):
    """Parameters that are left to `make test-slow`."""
    return [pytest.param(each, marks=pytest.mark.slow) for each in values]


@contextlib.contextmanager
def impatient():
    """Only while a server is told to stand still: a busy one takes longer than this to start."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (mutation_queue, replication):
            patch.setattr(module, "STANDSTILL_SECONDS", 0.5)
        yield


@contextlib.contextmanager
def making(kind, nodes):
    """Yields a maker of such tables. They are dropped at the end, and their commands killed."""
    made = []

    def make(**options):
        made.append(kind(nodes, f"t{next(_numbers)}x", **options).create())
        return made[-1]

    yield make
    for table in made:
        for child in table.children:
            child.kill()
        table.drop()


@dataclass
class Tiering:
    nodes: list
    stem: str
    columns: str = "day Date, id UInt64, note String"
    engine: str = "MergeTree PARTITION BY toYYYYMM(day) ORDER BY (day, id)"
    cluster: str = "main"  # or "twins", or "" for one server
    sharding_key: str = ""
    key: str = "day"
    start: str = "2025-01-01"
    catalog: dict | None = None
    table_keys: dict = field(default_factory=dict)
    keys: dict = field(default_factory=dict)
    minds_readers: bool = False
    in_place: bool = False
    children: list = field(default_factory=list)

    def create(self):
        self.name, self.plain = f"db.{self.stem}", f"db.{self.stem}_plain"
        self.local = f"db.{self.stem}_local"
        self.hot = f"db.{self.stem}_hot" if self.cluster else self.local
        self.name = self.hot if self.in_place else self.name
        self.view = f"{self.name}__all" if self.in_place else self.name
        self.shards = self.nodes if self.cluster else self.nodes[:1]
        self.sql = self.nodes[0].sql
        self.on_shards(f"CREATE TABLE {self.local} ({self.columns}) ENGINE = {self.engine}")
        self.sql(f"CREATE TABLE {self.plain} AS {self.local}")
        if self.cluster:
            self.distribute(self.sharding_key)
        return self.with_files()

    def with_files(self):
        """Give it a catalog and the YAML file."""
        self.folder = self.nodes[0].folder
        self.catalog = self.catalog or {
            "type": "sql",
            "uri": f"sqlite:///{self.folder}/{self.stem}.db",
            "warehouse": f"file://{self.folder}/warehouse",
        }
        self.path = write_config(self.config(), self.folder)
        return self

    def drop(self):
        """Every command and proxy looks through the server's tables, so old ones slow them."""
        for node in self.nodes:
            if names := node.sql(f"SHOW TABLES FROM db LIKE '{self.stem}%'").split():
                node.request(f"DROP TABLE IF EXISTS {', '.join(f'db.{n}' for n in names)} SYNC")

    def distribute(self, key):
        engine = f"Distributed({self.cluster}, db, {self.stem}_local{key and f', {key}'})"
        self.sql(f"CREATE OR REPLACE TABLE {self.hot} AS {self.local} ENGINE = {engine}")

    def config(self):
        lake = {"catalog": "lake", "table": f"lake.{self.stem}"}
        segments = [
            {"name": "hot", "source": self.hot, "where": f"{self.key} >= {{hot_from}}"},
            {"name": "cold", "iceberg": lake, "where": f"{self.key} < {{hot_from}}"},
        ]
        table = {"watermarks": {"hot_from": self.start}, "segments": segments, **self.table_keys}
        return {
            "upstream": {"url": self.nodes[0].url, "user": "keeper", "password": PASSWORD},
            "catalogs": {"lake": self.catalog},
            "trim_grace": "0s",
            "tables": {self.name: table},
            **self.keys,
        }

    def on_shards(self, statement):
        for node in self.shards:
            node.sql(statement)

    def flush_log(self):
        for node in self.shards:
            flush_log(node)

    def alter(self, change):
        self.on_shards(f"ALTER TABLE {self.local} {change} SETTINGS mutations_sync = 1")
        self.sql(f"ALTER TABLE {self.plain} {change} SETTINGS mutations_sync = 1")
        if self.cluster and " COLUMN " in change and not change.startswith("MATERIALIZE"):
            self.sql(f"ALTER TABLE {self.hot} {change}")

    def fill(self, select=DAYS, by="number"):
        self.sql(f"INSERT INTO {self.plain} {select}")
        for index, node in enumerate(self.shards):
            share = f" WHERE {by} % 2 = {index}" if self.cluster == "main" else ""
            node.sql(f"INSERT INTO {self.local} {select}{share}")
        return self

    def insert(self, values, shard=-1):
        for node, target in [(self.shards[shard], self.local), (self.nodes[0], self.plain)]:
            node.sql(f"INSERT INTO {target} VALUES {values}", async_insert="0")

    def arguments(self, words):
        """The tests themselves read the hot table, which would stop every first trim."""
        force = ["--force"] if words[0] == "trim" and not self.minds_readers else []
        return [words[0], self.name, *words[1:], *force, "--config", str(self.path)]

    def run(self, *words, fails=False):
        """A command, in this process. Returns all that it printed."""
        result = CliRunner().invoke(main, self.arguments(words), catch_exceptions=False)
        assert result.exit_code == int(fails), result.output
        return result.output

    def publish(self):
        """As a running proxy would, after a change to the table."""

        async def ensure():
            config = load(self.path)
            async with Deployment(config) as deployment:
                await Publisher(deployment).ensure(config.find_table(self.name))

        asyncio.run(ensure())

    def export_ahead(self, value):
        """As a turn of `serve` does under `export_after`."""

        async def export():
            config = load(self.path)
            async with Deployment(config) as deployment:
                name = config.find_table(self.name)
                return await move(
                    deployment, name, "hot_from", lambda _: value, Progress(), only_exports=True
                )

        return asyncio.run(export())

    def move(self, value, *flags, fails=False):
        return self.run("move", "hot_from", value, *flags, fails=fails)

    def trim(self, *flags, fails=False):
        return self.run("trim", *flags, fails=fails)

    def rows(self, relation, select="*"):
        header, kinds, *rows = self.nodes[0].request(
            f"SELECT {select} FROM {relation} FORMAT TSVWithNamesAndTypes"
        ).body.splitlines()  # fmt: skip
        return header, kinds, sorted(rows)

    def assert_right(self, select="*"):
        final = "" if self.engine.startswith("MergeTree") else " SETTINGS final = 1"
        found, expected = (self.rows(each + final, select) for each in (self.view, self.plain))
        assert found == expected, (found[:2], sorted(set(found[2]) ^ set(expected[2]))[:9])

    def hot_partitions(self):
        """On each node. Nothing may be left detached."""
        where = f"WHERE table = '{self.stem}_local'"
        assert not any(
            node.sql(f"FROM system.detached_parts SELECT name {where}") for node in self.shards
        )
        select = f"SELECT DISTINCT _partition_id FROM {self.local} ORDER BY 1"
        return [node.sql(select).split() for node in self.shards]

    def open_catalog(self):
        return load_catalog("lake", **self.catalog)

    def iceberg(self):
        return self.open_catalog().load_table(f"lake.{self.stem}")

    def data_files(self):
        return [
            Path(task.file.file_path.removeprefix("file://"))
            for task in self.iceberg().scan().plan_files()
        ]

    def stored_files(self):
        return [
            path
            for path in self.folder.glob(f"warehouse/*/{self.stem}/data/**/*")
            if path.is_file()
        ]

    @contextlib.contextmanager
    def busy(self, *endpoints, errors_allowed=False):
        """Under a writer of recent rows, and readers of the view and of each proxy. The readers
        leave out rows noted as late, which the test itself inserts meanwhile."""
        old = (
            "SELECT count(), sum(cityHash64(*)) FROM {} WHERE day < '2026-01-01' AND note != 'late'"
        )
        expected, answers, done = self.sql(old.format(self.plain)), set(), threading.Event()

        def read(endpoint):
            reply = endpoint.request(old.format(self.name))
            if reply.status == 200 or not errors_allowed:
                answers.add(reply.text)

        def write(_):
            self.insert("('2026-06-01', 1, 'new')", shard=0)

        def repeat(work, endpoint):
            try:
                while not done.wait(0.3):
                    work(endpoint)
                work(endpoint)
            except Exception as error:
                answers.add(repr(error))

        jobs = [(write, None), *((read, each) for each in (self.nodes[0], *endpoints))]
        threads = [threading.Thread(target=repeat, args=job) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            done.set()
            for thread in threads:
                thread.join()
        assert answers == {expected}, (expected, answers)
