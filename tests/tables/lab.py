"""A database of one's own on shared servers, and registries that run beside the test."""

import asyncio
import contextlib
import copy
import json
import threading
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from hybridproxy.config.load import load
from hybridproxy.embedded.node import wait_until
from hybridproxy.model import TableName
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.runtime.registry import Registry
from tests.support.background import repeating

DAYS = "SELECT toDate('2025-01-01') + intDiv(number, 10) AS day, number AS id FROM numbers(3650)"
WHOLE = "3650\t6659425\n"


def save(path, config):
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps({"version": 1, **config}, indent=2))
    draft.replace(path)
    return path


class Served:
    """A registry, as `serve` runs it."""

    def __init__(self, path, config, name, **options):
        self.path, self.config, self.name = save(path, config), copy.deepcopy(config), name
        self.registry = Registry(path, load(path), **options)
        self.error = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run()])
        self._thread.start()

    async def _run(self):
        self._loop = asyncio.get_running_loop()
        task = asyncio.create_task(self.registry.run())
        while not self._stop.is_set() and not task.done():
            await asyncio.sleep(0.02)
        task.cancel()
        (self.error,) = await asyncio.gather(task, return_exceptions=True)
        await self.registry.close()

    def stop(self):
        self._stop.set()
        self._thread.join()

    @property
    def table(self):
        return self.registry.tables.get(self.name)

    @property
    def status(self):
        return self.registry.status[self.name]

    @property
    def entry(self):
        return self.config["tables"][str(self.name)]

    def save(self):
        save(self.path, self.config)

    def edit(self, **watermarks):
        self.entry["watermarks"].update(watermarks)
        self.save()

    def until(self, holds):
        """Gives the value that ended the wait. A snapshot, for one, may be gone a moment later."""
        found = None

        def look():
            nonlocal found
            found = holds()
            return found

        try:
            wait_until(look, "the registry", 60)
        except Exception as error:
            raise AssertionError(f"{self.registry.status} {self.error!r}") from error
        return found

    def reconcile(self):
        """Returns when the registry has done all that it sees fit to do, and seen the result."""
        for _ in range(2):
            asyncio.run_coroutine_threadsafe(self.registry.refresh(), self._loop).result(60)

    def ready(self):
        self.until(lambda: self.registry.ready)
        return self

    def publishes(self, **watermarks):
        self.until(lambda: self.table and watermarks.items() <= self.table.watermarks.items())

    def hold(self):
        return self.until(lambda: self.status.holds)[0]

    def refusal(self):
        return self.until(lambda: self.status.error)


@dataclass
class Lab:
    stack: object
    database: str
    folder: Path
    cleanup: contextlib.ExitStack

    @property
    def name(self):
        return TableName(self.database, "t")

    def sql(self, statement, **params):
        return self.stack.initiator.sql(statement, database=self.database, **params)

    def fails(self, statement, **params):
        reply = self.stack.initiator.request(statement, {"database": self.database, **params})
        assert reply.status != 200, reply.text
        return reply.text

    def logged(self, what, query_id):
        """From the query log, which hears of a query's end after its client does."""

        def look():
            self.sql("SYSTEM FLUSH LOGS")
            finished = f"query_id = '{query_id}' AND type = 'QueryFinish'"
            return self.sql(f"SELECT {what} FROM system.query_log WHERE {finished}")

        wait_until(look, "the query log")
        return look()

    def total(self):
        return self.sql("SELECT count(), sum(id) FROM t")

    def table(self, name, where="1", engine="MergeTree", rows=DAYS):
        self.sql(
            f"CREATE TABLE {name} ENGINE = {engine} ORDER BY id "
            f"AS SELECT * FROM ({rows}) WHERE {where}"
        )

    def overlapping(self):
        """Both hold June and July."""
        self.table("hot", "day >= '2025-06-01'")
        self.table("cold", "day < '2025-08-01'")

    def arrow(self, select):
        reply = self.stack.initiator.request(
            f"{select} FORMAT Parquet", {"database": self.database}
        )
        assert reply.status == 200, reply.text
        return pq.read_table(pa.BufferReader(reply.body))

    def days(self, where):
        return self.arrow(f"SELECT day, toInt64(id) AS id FROM ({DAYS}) WHERE {where}")

    def lake(self, rows, catalog=None):
        catalog = catalog or self.stack.open_catalog()
        catalog.create_namespace_if_not_exists(self.database)
        table = catalog.create_table(f"{self.database}.t", rows.schema)
        table.append(rows)
        return table

    def config(self, cold="cold", value="2025-07-01", key="day", where=None, **entry):
        """`cold` is a source, or None for the Iceberg table."""
        iceberg = {"catalog": "lake", "table": f"{self.database}.t"}
        hot_where, cold_where = where or (f"{key} >= {{w}}", f"{key} < {{w}}")
        segments = [
            {"name": "hot", "source": "hot", "where": hot_where},
            {"name": "cold", "where": cold_where}
            | ({"source": cold} if cold else {"iceberg": iceberg}),
        ]
        watermarks = {"w": value} if "{w}" in hot_where else {}
        return {
            "upstream": {"url": self.stack.initiator.url},
            "catalogs": {"lake": self.stack.catalog},
            "tables": {str(self.name): {"watermarks": watermarks, "segments": segments, **entry}},
        }

    def file(self, config):
        return save(self.folder / f"hybrid{len(list(self.folder.iterdir()))}.yaml", config)

    def start(self, config, **options):
        served = Served(self.file(config), config, self.name, **options)
        self.cleanup.callback(served.stop)
        return served

    def serve(self, config, **options):
        return self.start(config, **options).ready()

    def with_publisher(self, config, work):
        async def run():
            async with Deployment(load(self.file(config))) as deployment:
                return await work(Publisher(deployment))

        return asyncio.run(run())

    def publish(self, config):
        return self.with_publisher(config, lambda publisher: publisher.ensure(self.name))

    @contextlib.contextmanager
    def readers(self, expected=WHOLE):
        """The view answers rightly all through the block."""
        answers, query = set(), f"SELECT count(), sum(id) FROM {self.name}"
        with repeating(lambda _: answers.add(self.stack.initiator.request(query).text), 0):
            yield
        assert answers == {expected}
