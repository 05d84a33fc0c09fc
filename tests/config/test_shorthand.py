"""Defaults, tier_by and nested catalog properties."""

import pytest

from hybridproxy.config.load import load
from hybridproxy.config.shorthand import MAX_TABLES
from hybridproxy.config.tables import TableKeys
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.catalog import _nested

HEAD = """\
version: 1
catalogs:
  lake: {type: rest, auth: {type: basic, basic: {username: me}}, ssl: {cabundle: false}}
defaults: {keep_hot: 90 days, late_rows: visible}
tables:
"""
ENTRY = "  db.{}: {{tier_by: my day, watermarks: {{hot_from: 2025-01-01}}{}}}\n"


def loaded(tmp_path, text):
    (path := tmp_path / "hybrid.yaml").write_text(text)
    return load(path)


def test_a_table_takes_the_defaults_that_it_does_not_override(tmp_path):
    own = [("a", ""), ("b", ", keep_hot: 1 year"), ("c", ", keep_hot: never")]
    config = loaded(tmp_path, HEAD + "".join(ENTRY.format(*each) for each in own))
    tables = list(config.tables.values())
    assert [table.keep_hot for table in tables] == ["90 days", "1 year", None]
    hot, cold = tables[0].segments
    assert (hot.source, hot.where, cold.iceberg.table) == ("db.a", "`my day` >= {hot_from}", "db.a")
    assert _nested(config.catalogs["lake"]) == {
        "type": "rest",
        "auth": {"type": "basic", "basic": {"username": "me"}},
        "ssl": {"cabundle": False},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + ENTRY.format("a", ", segments: [x]"), r":6: .*either tier_by or segments"),
        (HEAD + "  db.a: {tier_by: day}\n", r":6: .*needs hot_from"),
        (HEAD + "  db.a: {}\n", "is required, unless"),
        (HEAD.replace("90 days", "soon") + ENTRY.format("a", ""), r":4: defaults.keep_hot.*\Z"),
        (HEAD + "".join(f"  db.t{n}:\n" for n in range(MAX_TABLES + 1)), "at most 1,000"),
        (HEAD + "move_window: at night\n", "22:00-06:00"),
    ],
    ids=range(6),
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(HybridError, match=message):
        loaded(tmp_path, text)


def test_a_window_may_span_midnight(tmp_path):
    config = loaded(tmp_path, HEAD + "move_window: 22:30-06:00\n")
    times = [(22, 29), (22, 30), (3, 0), (6, 0)]
    assert [config.may_move_at(*each) for each in times] == [False, True, True, False]


def test_a_file_that_still_says_late_rows_hidden_loads_with_a_warning(caplog):
    entry = {"tier_by": "day", "watermarks": {"hot_from": "2025-01-01"}, "late_rows": "hidden"}
    config = TableKeys.model_validate({"catalogs": {"lake": {}}, "tables": {"db.t": entry}})
    assert config.tables["db.t"].late_rows is None
    assert "Delete that line" in caplog.text
