"""Two ClickHouse shards, an Iceberg table, and an oracle with every row in one plain MergeTree."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog
from pyiceberg.transforms import MonthTransform

from hybridproxy.embedded import sample
from hybridproxy.embedded.node import EmbeddedNode, running, shards, wait_until

WATERMARK = "2025-07-01"
# Both segments hold June and July, so a missing segment predicate shows as doubled rows.
HOT_HOLDS_FROM, COLD_HOLDS_UNTIL = "2025-06-01", "2025-08-01"


def account(name, *grants, extra=""):
    """XML for `users=`. The password is the name."""
    queries = "".join(f"<query>GRANT {grant}</query>" for grant in grants)
    return (
        f"<{name}><password>{name}</password><networks><ip>127.0.0.1</ip></networks>"
        f"<grants>{queries}</grants>{extra}</{name}>"
    )


USERS = (
    account("bi", "SELECT ON db.*", extra="<profile>readonly</profile>")
    + account("outsider", "SELECT ON db.countries")
    + account(
        "tenant",
        "SELECT ON db.*",
        extra="<databases><db><events><filter>country = 'DE'</filter></events></db></databases>",
    )
)

_COUNTRIES = """
CREATE TABLE db.countries (code String, name String, region String)
ENGINE = MergeTree ORDER BY code AS SELECT * FROM values(
    ('US', 'United States', 'Americas'), ('BR', 'Brazil', 'Americas'), ('DE', 'Germany', 'Europe'),
    ('FR', 'France', 'Europe'), ('GB', 'United Kingdom', 'Europe'), ('JP', 'Japan', 'Asia'),
    ('CI', 'Côte d''Ivoire', 'Africa'), ('NZ', 'New Zealand', 'Oceania'))
"""

# How another writer would store the events: Iceberg has no unsigned, Enum or DateTime types.
_AS_ICEBERG = """
    event_date, toDateTime64(event_time, 6, 'UTC') AS event_time, toInt64(user_id) AS user_id,
    toString(session_id) AS session_id, CAST(country, 'String') AS country,
    toString(device) AS device, url, toInt32(status) AS status,
    toInt64(duration_ms) AS duration_ms, revenue, score, tags, props
"""


@dataclass(frozen=True)
class Stack:
    folder: Path
    shards: list[EmbeddedNode]
    oracle: EmbeddedNode
    rows: int

    @property
    def initiator(self):
        return self.shards[0]

    @property
    def catalog(self):
        """The properties of the catalog `lake`."""
        warehouse = self.initiator.folder / "warehouse"  # a node reads below its own folder only
        warehouse.mkdir(exist_ok=True)
        return {
            "type": "sql",
            "uri": f"sqlite:///{self.folder}/catalog.db",
            "warehouse": f"file://{warehouse}",
        }

    @property
    def events(self):
        return sample.events(self.rows)

    def open_catalog(self):
        return load_catalog("lake", **self.catalog)

    def load_sharded(self, name, where="1"):
        sample.load_sharded(self.shards, name, self.rows, where)
        for node in self.shards:
            node.sql(f"OPTIMIZE TABLE db.{name}_local FINAL")

    def write_iceberg(self, name, select, month_of=None):
        """Write lake.NAME through PyIceberg, and return a table function that reads it."""
        catalog = self.open_catalog()
        catalog.create_namespace_if_not_exists("lake")
        reply = self.initiator.request(f"{select} FORMAT Parquet")
        assert reply.status == 200, reply.text
        rows = pq.read_table(pa.BufferReader(reply.body))
        table = catalog.create_table(f"lake.{name}", rows.schema)
        if month_of:
            with table.update_spec() as spec:
                spec.add_field(month_of, MonthTransform())
        table.append(rows)
        return f"IcebergLocal('{table.location().removeprefix('file://')}')"

    def load_iceberg(self):
        select = f"SELECT {_AS_ICEBERG} FROM {self.events} WHERE event_date < '{COLD_HOLDS_UNTIL}'"
        engine = self.write_iceberg("events", select, month_of="event_date")
        self.initiator.sql(f"CREATE TABLE db.events_cold ENGINE = {engine}")

    def config(self, *, managed=False, watermark=WATERMARK, name="db.events", **keys):
        """The file for the events, as a dict. `managed` reads the cold side through the catalog."""
        cold = (
            {"iceberg": {"catalog": "lake", "table": "lake.events"}}
            if managed
            else {"source": "db.events_cold"}
        )
        segments = [
            {"name": "hot", "source": "db.events_hot", "where": "event_date >= {hot_from}"},
            {"name": "cold", **cold, "where": "event_date < {hot_from}"},
        ]
        return {
            "upstream": {"url": self.initiator.url},
            "catalogs": {"lake": self.catalog},
            "tables": {name: {"watermarks": {"hot_from": watermark}, "segments": segments}},
            **keys,
        }


def in_place(stack):
    """Make db.events the hot table itself, and give the file for that."""
    stack.initiator.sql("RENAME TABLE db.events_hot TO db.events")
    config = stack.config(managed=True)
    config["tables"]["db.events"]["segments"][0]["source"] = "db.events"
    return config


def change_accounts(stack, hybrid, old, new):
    """The embedded server reads its accounts only as it starts. The proxy keeps running."""
    for node in (stack.initiator, stack.oracle):
        assert old in node.users
        node.users = node.users.replace(old, new)
        node.stop()
        node.launch()
    stack.oracle.wait()
    wait_until(hybrid.answers, "ClickHouse to be back")


@contextlib.contextmanager
def servers(folder, rows=0, *, timezone="UTC", users=USERS):
    """Two shards and an oracle, each with `db` and db.countries. The oracle gets `rows` events."""
    nodes = shards(folder, timezone=timezone, users=users)
    oracle = EmbeddedNode(folder=folder / "oracle", timezone=timezone, users=users)
    oracle.clusters = {"main": [[oracle.tcp_port]]}
    for node in [*nodes, oracle]:
        node.extra_config = "<macros><cluster>main</cluster></macros>"
    with running([*nodes, oracle]):
        for node in [*nodes, oracle]:
            node.sql("CREATE DATABASE db")
            node.sql(_COUNTRIES)
        if rows:
            sample.load_mergetree([oracle], "db.events", rows)
            oracle.sql("OPTIMIZE TABLE db.events FINAL")
        yield Stack(folder, nodes, oracle, rows)


@contextlib.contextmanager
def tiered(folder, rows=120_000, **options):
    """db.events_hot on two shards and db.events_cold (lake.events) in Iceberg, overlapping."""
    with servers(folder, rows, **options) as stack:
        stack.load_sharded("events_hot", f"event_date >= '{HOT_HOLDS_FROM}'")
        stack.load_iceberg()
        yield stack
