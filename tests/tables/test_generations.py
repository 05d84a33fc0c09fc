"""Objects never change, one switch leads to the next ones, and one collector drops the old."""

import json

from hybridproxy.config.tables import IcebergRef
from hybridproxy.embedded.node import wait_until
from hybridproxy.model import DerivedTable, TableName
from hybridproxy.tables import freshness
from hybridproxy.tables.ddl.marks import MARK, Mark, Recipe
from hybridproxy.tables.ddl.objects import Object
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.publish import collector
from tests.tables.lab import WHOLE

NAME, HOT = TableName("db", "t"), TableName("db", "hot")
RECIPE = Recipe(kind="rollup", name="daily", keys=("day",), aggregates=("count()",))


def definition(generation, **cold):
    view, reader = TableName("db", "t__cold"), TableName("db", "t__cold__source")
    common = {"where": "1", "origin": "", "label": ""}
    lake = {"iceberg": IcebergRef(catalog="lake", table="lake.t"), "generation": generation, **cold}
    segments = (
        SegmentDefinition(name="hot", view=HOT, table=HOT, direct=True, **common),
        SegmentDefinition(name="cold", view=view, table=reader, **common, **lake),
    )
    return Definition(name=NAME, segments=segments, trust_seconds=30)


def made(name, owner=NAME, at=0, **facts):
    name = TableName("db", name)
    return Object(name, "", Mark(name=name, owner=owner, **facts).comment, 0, at)


def names(found):
    return sorted(each.name for each in found)


def test_a_retired_object_stays_for_twice_the_term_and_a_derived_one_for_the_grace():
    rollup = DerivedTable("daily", TableName("db", "t__cold__rollup__1"), (), ())
    old, new = definition("a", derived_tables=(rollup,)), definition("b")
    present = [
        *(made(f"t__cold__{each}") for each in ("a", "b", "source__a", "source__b")),
        made("t__cold__rollup__1", recipe=RECIPE),
    ]
    new = new.but(retired=collector.retired(old, new, 1000, [each.name for each in present]))
    views = ["t__cold__a", "t__cold__source__a"]
    assert collector.expired(new, present, 1059, 600) == []
    assert names(collector.expired(new, present, 1060, 600)) == views
    assert len(collector.expired(new, present, 1600, 600)) == 3
    assert len(collector.expired(new, present, 1060, keep_derived=None)) == 3
    assert collector.retired(new, new, 1100, [rollup.table]) == {"db.t__cold__rollup__1": 1000}


def test_what_was_never_published_goes_at_once_unless_a_mover_may_be_building_it():
    present = [made("t__cold__x", at=1000), made("t__cold__rollup__2", at=1000, recipe=RECIPE)]
    assert names(collector.expired(definition("a"), present, 1001, 1)) == ["t__cold__x"]
    assert len(collector.expired(definition("a"), present, 1060, 1)) == 2


def test_only_the_tables_own_objects_are_garbage():
    copy = Object(TableName("db", "t__copy"), "", made("t__cold__x").comment, 0)
    others = [made("t__x__cold", TableName("db", "t__x")), copy, Object(HOT, "", "mine", 0)]
    assert collector.expired(definition("a"), others, 10**9, 0) == []


def test_garbage_that_new_access_rules_cannot_close_is_unsafe():
    present = [
        made("t__cold__a", text="x", access="former"),
        made("t__cold__c", text="x", access="rules"),
        made("t__cold__source__a", snapshot="1.json"),
        made("t__cold__rollup__1", recipe=RECIPE),
    ]
    closed = definition("b", access="rules", closed_reader=True)
    assert names(collector.unsafe(closed, present)) == ["t__cold__a"]
    assert len(collector.unsafe(definition("b", access="rules"), present)) == 3


def test_a_rollup_of_an_earlier_release_is_a_derived_table():
    name = TableName("db", "t__cold__rollup__1")
    rollup = {"name": "daily", "keys": ["day"], "aggregates": ["count()"]}
    stored = {"version": 1, "name": name, "owner": NAME, "rollup": rollup, "segment": "cold"}
    mark = Object(name, "MergeTree", MARK + json.dumps(stored), 0).mark
    assert (mark.recipe, mark.holds_cold_rows) == (RECIPE, True)


class Grace:
    def __init__(self, seconds):
        self.trim_grace = seconds


def test_a_mover_with_a_short_grace_waits_out_a_proxys_longer_term():
    proxy, mover = Grace(600), Grace(1)
    old = freshness.with_term(proxy, None, definition("a"), renews=True)
    assert freshness.grace_ends_at(mover, old.but(changed_at=1000)) == 1060

    new = freshness.with_term(mover, old, old, renews=False)
    new = new.but(changed_at=2000, trusted_until=freshness.outlasting(old, new, 2000))
    assert freshness.grace_ends_at(mover, new) >= 2000 + freshness.trust_seconds(proxy, [old])
    # From then on the proxy keeps to the shorter one, until it applies its file again.
    assert freshness.trust_seconds(proxy, [new]) == 0.5
    assert freshness.with_term(proxy, new, new, renews=False).trust_seconds == 0.5
    assert freshness.with_term(proxy, new, new, renews=True).trust_seconds == 30


def texts(lab):
    select = "SELECT name, uuid FROM system.tables WHERE database = database() AND name LIKE 't%'"
    return dict(line.split("\t") for line in lab.sql(select).splitlines())


def test_a_commit_gives_new_objects_and_replaces_only_the_names_for_people(lab):
    lab.table("hot")
    lake, config = lab.lake(lab.days("day < '2025-07-01'")), lab.config(None)
    first, before = lab.publish(config), texts(lab)
    assert (lab.publish(config), texts(lab)) == (first, before)

    lake.append(lab.days("id = 0"))
    lab.publish(config)
    after = texts(lab)
    assert {name for name in before if after[name] != before[name]} == {"t", "t__cold"}
    assert len(after) == len(before) + 2
    assert lab.sql(f"SELECT count() FROM {first.segments[1].relation.sql}") == "1810\n"
    assert lab.sql("SELECT count() FROM t__cold") == "1811\n"


def test_the_objects_of_a_former_source_are_collected_and_data_stays(lab):
    lab.overlapping()
    lake = lab.lake(lab.days("day < '2025-07-01'"))
    short = {"trim_grace": "0s"}
    lab.publish(lab.config(None) | short)
    lab.sql("CREATE TABLE t__mine AS hot")
    config = lab.config() | short
    lab.serve(config).stop()

    def is_collected():
        lab.with_publisher(config, lambda publisher: publisher.collect(lab.name))
        return lab.sql("SHOW TABLES").split() == ["cold", "hot", "t", "t__mine"]

    wait_until(is_collected, "the collector")
    assert (lab.total(), len(lake.scan().to_arrow())) == (WHOLE, 1810)


def test_a_view_that_was_dropped_comes_back_under_its_name(lab):
    lab.table("hot")
    lab.lake(lab.days("day < '2025-07-01'"))
    config = lab.config(None)
    first = lab.publish(config)
    lab.sql(f"DROP VIEW {first.segments[1].relation.sql}")
    assert (lab.publish(config), lab.total()) == (first, WHOLE)
