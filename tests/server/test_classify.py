"""One reading of a statement's kind serves the front end, the router and the planner."""

import pytest

from hybridproxy.clickhouse.errors import Code
from hybridproxy.sql.statements import awaits_data, classify, find_tables


@pytest.mark.parametrize(
    "lead", ["", " \n", "-- DROP\n", "# DROP\n", "// DROP\n", "/* a /* DROP */ b */"]
)
@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("((select 1))", "read"),
        ("insert into t values", "insert"),
        ("KILL /**/ QUERY WHERE 1", "kill"),
        ("KILL MUTATION WHERE 1", "other"),
        ("ALTER TABLE t DROP COLUMN c", "alter"),
        ("SET DEFAULT ROLE r TO u", "alter"),
        ("", "other"),
    ],
)
def test_comments_do_not_change_the_kind(lead, text, kind):
    assert classify(lead + text) == kind


@pytest.mark.parametrize(
    ("text", "awaits"),
    [
        ("INSERT INTO t (a, `b c`) SETTINGS x = 1 FORMAT TSV ", True),
        ("INSERT INTO {t:Identifier} VALUES", True),
        ("INSERT INTO t SELECT * FROM input('a UInt8') FORMAT CSV", True),
        ("INSERT INTO t VALUES (1)", False),
        ("INSERT INTO t SELECT format FROM", False),
    ],
)
def test_where_data_begins(text, awaits):
    assert awaits_data(text) is awaits


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("SELECT @ FROM ev AS e /**/ FINAL", {"ev": {"FINAL"}}),
        ("SELECT @ FROM ev, other FINAL", {"ev": set()}),
        ("SELECT @ FROM {t:Identifier} SAMPLE 0.1", {"ev": {"SAMPLE"}}),
        ("INSERT INTO other FORMAT TSV ev FINAL", {}),
    ],
)
def test_tables_in_a_text_that_is_not_parsed(text, found):
    assert find_tables(text, {"ev"}, {"t": "ev"} if "{" in text else {}) == found


def test_error_codes_bear_clickhouses_names(tiered):
    codes = [code.value for code in Code]
    names = tiered.initiator.sql(f"SELECT errorCodeToName(arrayJoin({codes}))").split()
    assert names == [code.name for code in Code]
