"""One seeded history of a table: what people do to it, and what a plain table then holds.

A history is a table's shape and a list of steps, each with a seed of its own, so that any of them
can be left out. After each step the view equals the plain table, or fails and names the remedy.
The table has default settings. Unless the history is `patient`, trim_grace is short.
"""

import collections
import contextlib
import random
import shutil
from datetime import date, timedelta

import pyarrow as pa
from click.testing import CliRunner

from hybridproxy.cli import main
from hybridproxy.ledger.encoding import decode
from hybridproxy.sql.quote import identifier
from tests.histories.statements import (
    COLUMN_CHANGES,
    COMPARABLE,
    COPIES,
    DEPEND_ON_MERGES,
    MIGRATIONS,
    ONLY_THROUGH,
    REFUSED,
)
from tests.histories.through_the_proxy import ThroughTheProxy
from tests.mover.mortal import Mortal
from tests.mover.tiering import STEADY, Tiering
from tests.support.proxy import proxy
from tests.tables.published import published

DAYS = 120
_GRACE_SECONDS = 600
ENGINES = ["MergeTree"] * 8 + [
    "ReplacingMergeTree(v)",
    "ReplacingMergeTree(v, gone)",
    "SummingMergeTree(v)",
    "CollapsingMergeTree(sign)",
    "VersionedCollapsingMergeTree(sign, id)",
    "CoalescingMergeTree",
    "AggregatingMergeTree",
]
EXTRAS = ["Int32", "Int32", "Enum8('1' = 1, '2' = 2, '3' = 3)", "Dynamic", "Nullable(UInt64)"]
# Columns that no step alters, and their values. $N depends on the key alone, so that it does not
# matter which row's value a merge keeps.
CARRIED = [
    ("y JSON(n UInt8)", """'{"n":$N,"a":{"b":"x$N"}}'"""),
    ("y Variant(String, UInt8)", "'a$N'"),
    ("y DateTime64(9, 'UTC')", "'2025-01-01 00:00:00.12345678$N'"),
    ("y Nested(k String, n UInt8)", "['a', 'b'], [$N, 1]"),
    ("e UInt8 EPHEMERAL 3, y UInt8 DEFAULT e, twice UInt64 ALIAS id * 2", "$N"),
]
STEPS = {
    **{"insert": 5, "move": 4, "trim": 4, "move_back": 2, "delete": 2, "maintain": 1, "alter": 2},
    **{"through_the_proxy": 5, "round_the_proxy": 5},
    **{"mutate": 2, "detach": 1, "drop_partition": 1, "other_engine": 2},
    **{"restore_hot": 1, "restore_catalog": 1, "roll_back": 1, "lose_view": 1},
}


def day(number):
    return str(date(2025, 1, 1) + timedelta(number))


def draw(seed, length=5):
    pick = random.Random(seed)
    names = pick.choices(list(STEPS), list(STEPS.values()), k=length)
    return [(name, pick.getrandbits(32)) for name in ["move", *names]]


def draw_statements(seed):
    """A history that is sure to send some through the proxy."""
    pick = random.Random(seed)
    before = pick.choice([[], ["trim"], ["trim", "insert"], ["trim", "move"], ["alter"]])
    after = pick.choice(["trim", "insert", "move", "move_back", "round_the_proxy"])
    return [(name, pick.getrandbits(32)) for name in ["move", *before, "through_the_proxy", after]]


class SilentDifferenceError(AssertionError):
    pass


class _Patient(Tiering):
    """Each trim waits as long as it does by default."""

    def config(self):
        return {key: value for key, value in super().config().items() if key != "trim_grace"}


class History:
    kind = Tiering  # of its table
    partitions = ("toYYYYMM(day)",) * 3 + ("tuple()", "id % 2", "(toYYYYMM(day), id % 2)")
    share_in_place = 0.6

    def __init__(self, nodes, stem, seed, patient=False):
        self.patient = patient
        self.pick = pick = random.Random(seed)
        engine = pick.choice(ENGINES)
        self.merges, self.extra = engine != "MergeTree", pick.choice(EXTRAS)
        carried, self.carried_values = CARRIED[seed % len(CARRIED)]
        value = "SimpleAggregateFunction(sum, Int64)" if "Aggregating" in engine else "Int64"
        engine += f" PARTITION BY {pick.choice(self.partitions)} ORDER BY (day, id)"
        settings = ["allow_dimensions_outside_sorting_key = 1"] if "Aggregating" in engine else []
        if seed % 2:  # which a lightweight UPDATE needs
            settings += ["enable_block_number_column = 1", "enable_block_offset_column = 1"]
        if settings:
            engine += f" SETTINGS {', '.join(settings)}"
        self.table = table = (_Patient if patient else self.kind)(
            nodes,
            stem,
            columns=f"day Date, id UInt32, v {value}, sign Int8, gone UInt8, {carried}, "
            f"x {self.extra}",
            engine=engine,
            cluster="main" if pick.random() < 0.15 else "",
            sharding_key="id" if self.merges else "",
            in_place=pick.random() < self.share_in_place,
            table_keys={"keep_local": "1MB"} if seed % 3 == 0 else {},
        ).create()
        self.story = [f"{table.engine}, {table.columns}, {table.name}, {table.cluster!r}"]
        self.tally, self.mark, self.column, self.ids = collections.Counter(), 0, "x", 0
        self.unheard = False  # parts may have been attached, and no mover has looked since
        self.repeated = False  # rows that equal cold ones were inserted meanwhile
        self.states = {}  # the live row of each key, for engines whose rows cancel
        self._insert([self._new_row(pick.randrange(DAYS)) for _ in range(90)])
        self.catalog_file = table.catalog["uri"].removeprefix("sqlite:///")

    def play(self, steps):
        self.table.publish()
        for name, seed in steps:
            self.pick = random.Random(seed)
            self.story.append(name)
            self.tally[f"step {name}"] += 1
            getattr(self, name)()
            self.unheard |= name.endswith("_the_proxy") or name in ("lose_view", "restore_hot")
            self._check()
            self._check_local_columns()
        self.story.append("and at last")
        self._carry()
        self._check()

    def close(self):
        table = self.table
        table.drop()
        shutil.rmtree(table.folder / "warehouse" / "lake" / table.stem, ignore_errors=True)

    # What is expected

    def _rows(self, relation, where="1", endpoint=None):
        """An error is its text."""
        reply = (endpoint or self.table.nodes[0]).request(
            f"SELECT * FROM {relation} WHERE {where}", {"final": "1", "wait_end_of_query": "1"}
        )
        return collections.Counter(reply.text.splitlines()) if reply.status == 200 else reply.text

    def _check(self, hybrid=None, may_fail=False):
        """Of the view, or through a proxy. Tells whether it answered."""
        table = self.table
        answer = self._rows(table.name, endpoint=hybrid) if hybrid else self._rows(table.view)
        plain = self._rows(table.plain)
        if answer == plain:
            self.tally["equal"] += 1
            return True
        if not isinstance(answer, str):
            found = (answer - plain, plain - answer)
            raise SilentDifferenceError(f"only in the answer, only in the plain table: {found}")
        assert may_fail or self.repeated, answer
        assert "hybridproxy resolve" in answer or "hybridproxy delete" in answer, answer
        self.tally["fails with the remedy"] += 1
        return False

    def _check_local_columns(self):
        """If the definition names some, they hold exactly what the lake serves."""
        definition = published(self.table) if self.table.table_keys else None
        if not definition:
            return
        cold, node = definition.segments[1], self.table.nodes[0]
        if cold.unmerged or cold.dispute or cold.missing:
            return
        for local in cold.derived_tables:
            select = f"SELECT {', '.join(map(identifier, local.keys))} FROM"
            served = f"{cold.relation.sql} WHERE {definition.as_served.predicates()[cold.name]}"
            ours, lake = (node.sql(f"{select} {each}") for each in (local.table.sql, served))
            if sorted(ours.splitlines()) != sorted(lake.splitlines()):
                raise SilentDifferenceError(f"the local columns differ from the lake: {ours, lake}")
            self.tally["local columns equal"] += 1

    def _expect(self, rows):
        self.table.sql(f"TRUNCATE TABLE {self.table.plain}")
        text = "".join(f"{row}\n" for row in rows.elements())
        self.table.sql(f"INSERT INTO {self.table.plain} FORMAT TSV\n{text}", async_insert="0")

    @property
    def _cold(self):
        return f"day < '{day(self.mark)}'"

    @property
    def _trimmed(self):
        return self._cold

    # Commands

    def _run(self, *words):
        self.story.append(f"  {' '.join(words)}")
        arguments = self.table.arguments(words)
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return result.exit_code, result.output

    def _must(self, *words):
        """After an attachment, rows that equal cold ones look like a restore."""
        status, said = self._run(*words)
        if status and "inserted a second time" in said and self.repeated:
            self.tally["conflict over repeated rows"] += 1
            self._run("resolve", "--keep", "all")
            status, said = self._run(*words)
        assert not status, said
        return said

    def _kill(self, *words):
        """Sometimes starts the command first, and kills it after some step."""
        if self.pick.random() > 0.3:
            return False
        at = self.pick.randrange(1, 16)
        self.story.append(f"  {' '.join(words)}, killed after step {at}")
        mortal = Mortal(self.table, *words, at=at)
        mortal.process.join(_GRACE_SECONDS if self.patient else 0)
        mortal.wait()
        assert "Traceback" not in mortal.output, mortal.output
        self.tally["killed"] += mortal.signalled
        return mortal.signalled

    def _carry(self):
        self._must("move", "hot_from", day(self.mark))
        self.unheard = self.repeated = False

    def _settle(self, *keeps):
        """The view is as it was, fails, or has a conflict. Gives the choice that settled that."""
        said = self._run("resolve")[1]
        answer = self._rows(self.table.view)
        self.tally["query fails"] += isinstance(answer, str)
        if "Conflict" not in said:
            assert "no conflict" in said, said
            return None
        self.tally["conflict"] += 1
        conflicts = said.split("Conflict")[1:]
        keep = self.pick.choice([k for k in keeps if all(f"--keep {k}" in c for c in conflicts)])
        self._must("resolve", "--keep", keep)
        return keep

    # Steps

    def _new_row(self, number):
        self.ids += 1
        return day(number), self.ids, self.pick.randrange(1, 9), 1, 0, self.pick.randrange(1, 4)

    def _values(self, row):
        carried = self.carried_values.replace("$N", str(row[1] % 7))
        return f"({', '.join(map(repr, row[:5]))}, {carried}, '{row[5]}')"

    def _insert(self, rows):
        table = self.table
        for shard in range(len(table.shards)):
            if share := [row for row in rows if row[1] % len(table.shards) == shard]:
                table.insert(", ".join(map(self._values, share)), shard)
        self.states |= {row[:2]: row for row in rows}

    def insert(self):
        pick, engine = self.pick, self.table.engine
        rows = [self._new_row(pick.randrange(DAYS)) for _ in range(pick.randrange(1, 4))]
        for old in pick.sample(
            sorted(self.states.values()), min(len(self.states), pick.randrange(4))
        ):
            changed = (*old[:2], old[2] + pick.randrange(1, 4), *old[3:])
            if "Collapsing" in engine:
                alive = old[3] > 0
                if alive:
                    rows.append((*old[:3], -1, *old[4:]))
                if not alive or (pick.random() < 0.6 and "Versioned" not in engine):
                    rows.append((*changed[:3], 1, *old[4:]))
            elif "Replacing" in engine:
                rows.append(
                    (
                        *old[:2],
                        old[2] + pick.choice([-20, 30, 50]) + self.ids,
                        1,
                        int(pick.random() < 0.3),
                        old[5],
                    )
                )
            else:
                rows.append(changed if self.merges else old)
                self.repeated = self.unheard
        self.story.append(f"  {rows}")
        self._insert(rows)

    def _move(self, mark):
        if self._kill("move", "hot_from", day(mark)):
            self._check()
        status, said = self._run("move", "hot_from", day(mark))
        if status and "Free them first" in said:
            self.tally["refused"] += 1
            self.trim()
        if status:
            self._must("move", "hot_from", day(mark))
        self.mark = mark

    def move(self):
        self._move(min(self.mark + self.pick.choice([0, 12, 31, 45]) + 31 * (not self.mark), DAYS))

    def move_back(self):
        self._move(max(self.mark - self.pick.choice([10, 31, 60]), 0))

    def trim(self):
        if self._kill("trim"):
            self._check()
        any_left = f"SELECT 1 FROM {self.table.hot} WHERE {self._trimmed} LIMIT 1"
        status, said = self._run("trim")
        if status or "late rows" in said:  # those stay until a move has carried them
            self._carry()
            self._must("trim")
        assert not self.table.sql(any_left), said

    def delete(self):
        where = self.pick.choice(
            [f"id % 5 = {self.pick.randrange(5)}", "toMonth(day) = 1", "id < 9"]
        )
        words = ["delete", "--where", where]
        if self.pick.random() < 0.2:
            words.append("--erase")
        before = self._rows(self.table.view)
        self.table.sql(f"ALTER TABLE {self.table.plain} DELETE WHERE {where}", mutations_sync="1")
        if (
            self._kill(*words)
            and not self.merges
            and not isinstance(now := self._rows(self.table.view), str)
        ):
            assert self._rows(self.table.plain) <= now <= before
        self._must(*words)
        self._forget_deleted()

    def _forget_deleted(self):
        live = {tuple(row.split("\t")[:2]) for row in self._rows(self.table.plain)}
        self.states = {
            key: row for key, row in self.states.items() if (key[0], str(key[1])) in live
        }

    def maintain(self):
        if self._kill("maintain"):
            self._check()
        self._must("maintain")

    def alter(self):
        self._carry()
        table, kind = self.table, self.pick.choice(sorted(COLUMN_CHANGES))
        wider = self.pick.choice(["Nullable(Int64)", "Nullable(String)"])
        changes = [each.format(x=self.column, type=wider) for each in COLUMN_CHANGES[kind]]
        if kind in ("ALTER MODIFY COLUMN", "ALTER CLEAR COLUMN") and "Coalescing" in table.engine:
            return
        if table.cluster or self.pick.random() < 0.5:
            self.story.append(f"  {changes}")
            for change in changes:
                if change.startswith(("CLEAR", "MATERIALIZE")):  # not for a Distributed table
                    self._directly(f"ALTER TABLE {{t}} {change}")
                else:
                    table.alter(change)
                if change.startswith("MATERIALIZE"):  # an expression that nobody saw is a conflict
                    table.publish()
            self.table.publish()
        else:
            with ThroughTheProxy(self) as proxied:
                for change in changes:
                    assert proxied.send(f"ALTER TABLE {{t}} {change}")
                    self._check(proxied.hybrid)
        if kind == "ALTER RENAME COLUMN":
            self.column += "x"

    @contextlib.contextmanager
    def proxy(self):
        config = self.table.config() | ({} if self.patient else STEADY)
        config["tables"][self.table.name]["watermarks"]["hot_from"] = day(self.mark)
        with proxy(config, self.table.folder) as started:
            yield started

    def statement(self, template, name):
        return template.replace("{t}", name).replace("{other}", f"{name}_other")

    def _directly(self, template):
        self.story.append(f"  directly: {template}")
        table = self.table
        for node in table.shards:
            node.sql(self.statement(template, table.local), mutations_sync="1")
        table.sql(self.statement(template, table.plain), mutations_sync="1")

    def _partition(self, where="1", table=""):
        table = table or self.table.plain
        select = f"SELECT DISTINCT _partition_id FROM {table} WHERE {where} ORDER BY 1"
        return self.pick.choice(self.table.sql(select, final="1").split() or [""])

    def _draw(self, statements):
        """One of them, over two tables {other} that hold the same few new rows."""
        pick, table = self.pick, self.table
        kinds = set(statements) - (DEPEND_ON_MERGES if self.merges else set())
        if table.cluster and statements is not REFUSED:  # only the first shard has {other}
            kinds = {kind for kind in kinds if "{other}" not in statements[kind]}
        if not table.in_place:  # a copy of a hot table with a name of its own has its own rows
            kinds -= COPIES
        kind = pick.choice(sorted(kinds))
        self.tally[f"statement {kind}"] += 1
        rows = ", ".join(self._values(self._new_row(pick.randrange(DAYS))) for _ in range(8))
        for name in (table.local, table.plain):
            table.sql(f"CREATE OR REPLACE TABLE {name}_other AS {name}")
            table.sql(f"INSERT INTO {name}_other VALUES {rows}", async_insert="0")
        where = pick.choice(["id % 4 = 0", f"id = {pick.randrange(90)}", "toMonth(day) = 4"])
        if pick.random() < 0.4:
            where += f" AND NOT {self._cold}"
        names = {"t": "{t}", "other": "{other}", "cold": self._partition(self._cold)}
        source = f"{table.plain}_other" if "' FROM {other}" in statements[kind] else table.plain
        partition = self._partition(table=source)
        return statements[kind].format(where=where, partition=partition, **names)

    def through_the_proxy(self):
        """Each statement is carried out whole, or refused."""
        table = self.table
        if not self._partition():
            return
        self._carry()
        with ThroughTheProxy(self) as proxied:
            if table.in_place and self._partition(self._cold):
                proxied.send_in_vain(self._draw(REFUSED))
            for _ in range(3):
                if not self._partition():
                    break
                if table.in_place and not table.cluster and self.pick.random() < 0.2:
                    self._migrate(proxied)
                else:
                    proxied.send(self._draw(COMPARABLE | ONLY_THROUGH), may_be_killed=True)
                    assert self._rows(f"{table.local}_other") == self._rows(f"{table.plain}_other")
                table.flush_log()
                self._check(proxied.hybrid)
        self._forget_deleted()

    def _migrate(self, proxied):
        kind = self.pick.choice(sorted(MIGRATIONS))
        self.tally[f"statement {kind}"] += 1
        for template in MIGRATIONS[kind]:
            # One that was killed before it began is sent again, as a migration tool would.
            may_be_killed = template.startswith(("RENAME", "DROP TABLE {t} ", "DETACH"))
            assert proxied.send(template, may_be_killed) or proxied.send(template)

    def is_as_the_plain_tables(self, hybrid):
        """Also in which of them exist."""
        table = self.table
        pairs = [(table.name, table.plain)]
        pairs += [(table.local + each, table.plain + each) for each in ("_other", "_old")]
        for ours, plain in pairs:
            found, expected = self._rows(ours, endpoint=hybrid), self._rows(plain)
            if found != expected and not all("UNKNOWN_TABLE" in each for each in (found, expected)):
                return False
        return True

    def round_the_proxy(self):
        """The next query is right or fails, and an operator can then have it right."""
        table = self.table
        if not table.in_place or not self._partition():
            return self.mutate()
        self._carry()
        cold = self._rows(table.plain, self._cold)
        with self.proxy() as hybrid:
            self._directly(self._draw(COMPARABLE))
            table.flush_log()
            if not self._check(hybrid, may_fail=True):
                self.tally["conflict"] += 1
                if self._run("resolve", "--keep", "hot")[0]:
                    self.tally["dismissed"] += 1
                    self._must("resolve", "--keep", "cold")
                    self._assert_kept(cold)
                self._check(hybrid)
        return self._forget_deleted()

    def _assert_kept(self, cold):
        """A change that is dismissed holds for hot rows, and leaves the lake's as they were."""
        answer = self._rows(self.table.view)
        assert not isinstance(answer, str), answer
        least = cold + self._rows(self.table.plain, f"NOT ({self._cold})")
        assert least <= answer <= least + self._rows(self.table.plain, self._cold)
        self._expect(answer)

    def mutate(self):
        """Exported rows change in the hot table alone, which has a name of its own."""
        if self.table.in_place:
            return
        self._carry()
        table, where = self.table, f"{self._cold} AND id % 3 = 0"
        change = "DELETE" if self.merges or self.pick.random() < 0.5 else "UPDATE v = v + 100"
        plain, before = self._rows(table.plain), self._rows(table.hot, self._cold)
        table.on_shards(
            f"ALTER TABLE {table.local} {change} WHERE {where} SETTINGS mutations_sync = 1"
        )
        after = self._rows(table.hot, self._cold)
        ranges = set(table.sql(f"SELECT _partition_id FROM {table.hot} WHERE {self._cold}").split())
        keep = self._settle(*["cold", "hot", "both"][: 1 if self.merges else 3])
        if keep in ("hot", "both"):
            # A range that has lost every row counts as trimmed.
            within = f"_partition_id IN {('', '', *ranges)}"
            lost = (
                (before - after) & self._rows(table.plain, within)
                if keep == "hot"
                else collections.Counter()
            )
            self._expect(plain - lost + (after - before if keep == "hot" else after - plain))
        self.trim()

    def _old_partitions(self):
        """None of a table in place, where a statement on a partition is meant for all its rows."""
        table = self.table
        if table.in_place:
            return []
        select = (
            f"SELECT _partition_id FROM {table.hot} GROUP BY 1 HAVING min({self._cold}) ORDER BY 1"
        )
        return table.sql(select).split()

    def detach(self):
        self._carry()
        for partition in self._old_partitions()[:1]:
            alter = f"ALTER TABLE {self.table.local} {{}} PARTITION ID '{partition}'"
            self.table.on_shards(alter.format("DETACH"))
            self._run("move", "hot_from", day(self.mark))
            self.table.on_shards(alter.format("ATTACH"))
            self._settle("cold")
            self._carry()
            self.trim()

    def drop_partition(self):
        self._carry()
        for partition in self._old_partitions()[:1]:
            self.table.on_shards(f"ALTER TABLE {self.table.local} DROP PARTITION ID '{partition}'")
            self._settle("cold")
            self._carry()

    def other_engine(self):
        self.trim()
        if not self.table.open_catalog().table_exists(f"lake.{self.table.stem}") or not self.mark:
            return
        lake, plain = self.table.iceberg(), self.table.plain
        kind = self.pick.choice(["append", "delete", "compact"])
        self.story.append(f"  {kind}")
        if kind == "compact":
            lake.overwrite(lake.scan().to_arrow())
        elif kind == "delete":
            lake.delete(f"{self._cold} and id < 30")
            self.table.sql(
                f"ALTER TABLE {plain} DELETE WHERE {self._cold} AND id < 30", mutations_sync="1"
            )
            self.states = {
                k: row for k, row in self.states.items() if k[1] >= 30 or k[0] >= day(self.mark)
            }
        elif not self.merges and len(row := lake.scan(self._cold, limit=1).to_arrow()):
            same = f"id = {row['id'][0]} AND v = {row['v'][0]}"
            if len(self._rows(plain, same)) == 1:
                lake.append(pa.table(row))
                self.table.sql(f"INSERT INTO {plain} SELECT * FROM {plain} WHERE {same} LIMIT 1")
        self.table.publish()

    def _goes_on(self):
        """Between a backup and its restore."""
        self._insert([self._new_row(self.pick.randrange(max(self.mark, 1)))])
        self._move(min(self.mark + 20, DAYS))
        if self.pick.random() < 0.7:
            self.trim()

    def restore_hot(self):
        self._carry()
        table, backup = self.table, f"{self.table.local}_backup"
        table.on_shards(f"CREATE TABLE {backup} CLONE AS {table.local}")
        self._goes_on()
        table.on_shards(f"EXCHANGE TABLES {backup} AND {table.local}")
        table.on_shards(f"DROP TABLE {backup} SYNC")
        hot = self._rows(table.hot, f"NOT ({self._cold})")
        if hot == self._rows(table.plain, f"NOT ({self._cold})"):
            if table.in_place:
                self._must("resolve", "--keep", "both")
            self._settle(*["cold", "both"][: 1 if self.merges else 2])
            self.trim()

    def restore_catalog(self):
        self._carry()
        shutil.copy(self.catalog_file, f"{self.catalog_file}.backup")
        self._goes_on()
        shutil.copy(f"{self.catalog_file}.backup", self.catalog_file)
        self.table.publish()
        if self._settle("verified", "cold"):
            self._check()

    def roll_back(self):
        self._goes_on()
        lake = self.table.iceberg()
        exported = decode(lake.properties, "").snapshot
        older = [s for s in lake.snapshots() if exported and s.sequence_number < exported.sequence]
        if older:
            lake.manage_snapshots().set_current_snapshot(
                self.pick.choice(older).snapshot_id
            ).commit()
            self.table.publish()
            assert self._settle("verified")

    def lose_view(self):
        self._carry()
        self.table.sql(f"DROP VIEW {self.table.view}")
        self.table.path.write_text(self.table.path.read_text().replace(day(self.mark), day(0)))
        self.table.publish()
