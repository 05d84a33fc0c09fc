"""The stack for the benchmarks, and what a user could do on it without the proxy."""

import contextlib
import sys
import tempfile
from pathlib import Path

from tests.support.stack import WATERMARK, tiered

# By contender, the table that stands for the hybrid one.
TABLES = {"view": "db.peer_view", "merge": "db.peer_merge", "all-hot": "db.all_hot"}
# Each segment, typed and guarded, for plans written by hand.
HOT, COLD = "db.peer_hot", "db.peer_cold"


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="hybrid-bench-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def stack_with_peers(rows):
    print(f"Loading {rows:,} rows ...", file=sys.stderr)
    with scratch() as folder, tiered(folder, rows) as stack:
        stack.load_sharded("all_hot")
        _create_views(stack.initiator.sql)
        yield stack


def _create_views(sql):
    described = sql("DESCRIBE db.events_hot FORMAT TSVRaw").splitlines()
    columns = [line.split("\t")[:2] for line in described]
    declared = ", ".join(f"{name} {kind}" for name, kind in columns)
    casts = ", ".join(f"CAST(c.{name} AS {kind}) AS {name}" for name, kind in columns)
    hot = f"SELECT * FROM db.events_hot WHERE event_date >= '{WATERMARK}'"
    cold = f"SELECT {casts} FROM db.events_cold AS c WHERE c.event_date < '{WATERMARK}'"
    sql(f"CREATE VIEW {HOT} AS {hot}")
    sql(f"CREATE VIEW {COLD} ({declared}) AS {cold}")
    sql(f"CREATE VIEW {TABLES['view']} ({declared}) AS {hot} UNION ALL {cold}")
    sql(f"CREATE TABLE db.both ({declared}) ENGINE = Merge(db, '^events_(hot|cold)$')")
    sql(
        f"CREATE VIEW {TABLES['merge']} AS SELECT * FROM db.both "
        f"WHERE (_table != 'events_cold' AND event_date >= '{WATERMARK}') "
        f"OR (_table = 'events_cold' AND event_date < '{WATERMARK}')"
    )
