"""A hybrid table that bears the name of its own first segment, and columns of every kind."""

import pyarrow as pa
import pytest

from hybridproxy.errors import HybridError
from hybridproxy.model import SkipIndex, TableName
from tests.tables.lab import WHOLE

TOTAL = "SELECT count(), sum(id) FROM {}"


def in_place(lab, cold="cold", **keys):
    config = lab.config(cold, **keys)
    config["tables"][str(lab.name)]["segments"][0]["source"] = "t"
    return config


def test_the_real_table_is_untouched_and_the_view_follows_it(lab):
    lab.table("t", "day >= '2025-06-01'")
    lab.lake(lab.days("day < '2025-08-01'"))
    before = lab.sql("SHOW CREATE t")
    served = lab.serve(in_place(lab, None))
    assert served.table.in_place and served.table.view == TableName(lab.database, "t__all")
    assert served.table.segments[1].stored == {"day": "Date32", "id": "Int64"}
    assert lab.sql("SHOW CREATE t") == before
    assert lab.sql(TOTAL.format("t__all")) == WHOLE
    lab.sql("ALTER TABLE t ADD COLUMN more UInt8 DEFAULT 2, ADD INDEX `a b` id + 1 TYPE set(5)")
    # Columns and indexes are read one after the other, so they may come in two revisions.
    served.until(lambda: served.table.skip_indexes and len(served.table.columns) == 3)
    assert served.table.skip_indexes == (SkipIndex("a b", "set(5)", "id + 1"),)
    assert lab.sql("SELECT sum(more) FROM t__all") == "7300\n"


@pytest.mark.slow
def test_an_entry_goes_in_place_and_back(lab):
    lab.overlapping()
    served = lab.serve(lab.config())
    served.entry["segments"][0]["source"] = "t"
    served.save()
    lab.sql(served.refusal().partition("run: ")[2])
    served.until(lambda: served.table.in_place)
    assert lab.sql(TOTAL.format("t__all")) == WHOLE

    served.entry["segments"][0]["source"] = "hot"
    served.save()
    served.until(lambda: served.status.error)
    assert lab.sql(TOTAL.format("t__all")) == WHOLE
    lab.sql("RENAME TABLE t TO hot")
    served.until(lambda: not served.table.in_place)
    assert lab.total() == WHOLE
    served.until(lambda: lab.sql("EXISTS t__all") == "0\n")


def test_another_object_named_all_is_left_alone(lab):
    for name in ("t", "cold", "t__all"):
        lab.table(name)
    with pytest.raises(HybridError, match="t__all already exists"):
        lab.publish(in_place(lab))
    assert "MergeTree" in lab.sql("SHOW CREATE t__all")


def test_skip_indexes_are_found_behind_distributed(lab):
    for node in lab.stack.shards:
        node.sql(
            f"CREATE TABLE {lab.database}.part (day Date, id UInt64, `INDEX` String, "
            "INDEX words lower(`INDEX`) TYPE tokenbf_v1(64, 2, 0)) ENGINE = MergeTree ORDER BY id"
        )
    lab.sql(f"CREATE TABLE hot AS part ENGINE = Distributed(main, {lab.database}, part)")
    [index] = lab.publish(lab.config(None)).to_table().skip_indexes
    assert (index.name, index.type) == ("words", "tokenbf_v1(64, 2, 0)")


@pytest.mark.parametrize("flatten", ["0", "1"])
def test_ephemeral_nested_and_oddly_named_columns(lab, flatten):
    odd = ["`_stored`", "`_column0`", "`a.b`", "`it's \\` \\\\`", "`select`", "`{w}`", "`é ü`"]
    columns = (
        "day Date, id UInt64, raw String EPHEMERAL 'abc', twice String EPHEMERAL concat(raw, raw), "
        "size UInt64 DEFAULT length(twice), n Nested(k String, v Int32), "
        "first String ALIAS n.k[1], "
        "code LowCardinality(UInt8), " + ", ".join(f"{name} Int64 DEFAULT id + 1" for name in odd)
    )
    for name in ("hot", "plain"):
        lab.sql(
            f"CREATE TABLE {name} ({columns}) ENGINE = MergeTree ORDER BY id",
            flatten_nested=flatten,
            allow_suspicious_low_cardinality_types="1",
        )
        lab.sql(f"INSERT INTO {name} (day, id, raw) VALUES ('2025-08-01', 1, 'x')")
    nested = ("n", "[('a', 5)]") if flatten == "0" else ("n.k, n.v", "['a'], [5]")
    lab.sql(f"INSERT INTO plain (day, id, {nested[0]}) VALUES ('2025-01-01', 0, {nested[1]})")
    rows = lab.days("id = 0").append_column("n", pa.array([[{"k": "a", "v": 5}]]))
    lab.lake(rows.append_column("_stored", pa.array([1])))
    lab.publish(lab.config(None))
    for query in (
        "SELECT *, first FROM {} ORDER BY id FORMAT TSVWithNamesAndTypes",
        "SELECT id, n.k, n.v FROM {} ARRAY JOIN n",
    ):
        assert lab.sql(query.format("t")) == lab.sql(query.format("plain"))


def test_any_legal_table_name(lab):
    name = "`a\\`b'c\\\\ é`"
    lab.table(name, "day >= '2025-06-01'")
    lab.lake(lab.days("day < '2025-08-01'"))
    config = lab.config(None)
    entry = config["tables"].pop(str(lab.name))
    entry["segments"][0]["source"] = name
    config["tables"][f"{lab.database}.{name}"] = entry
    table = TableName(lab.database, "a`b'c\\ é")
    serials = [lab.with_publisher(config, lambda p: p.ensure(table)).serial for _ in range(2)]
    assert serials == [1, 1]
    assert lab.sql(TOTAL.format(table.all_rows.sql)) == WHOLE
