import pytest

from hybridproxy.model import Dependent, HybridTable, Segment, TableName
from hybridproxy.tables.runtime.names import NameIndex


def table(database):
    name = TableName(database, "events")
    return name, HybridTable(name, (), (Segment("hot", "1", name),), "1", in_place=True)


INDEX = NameIndex(
    dict(map(table, ["acme", "globex", "initech"])),
    {
        TableName("globex", "report"): Dependent(
            TableName("globex", "events"), "a view", "SELECT count() FROM events"
        )
    },
)


@pytest.mark.parametrize(
    ("text", "database", "found"),
    [
        ("SELECT 1 FROM events", "acme", "acme"),
        ("SELECT 1 FROM events JOIN `initech`.events USING id", "acme", "acme initech"),
        ("SELECT 1 FROM globex.report", "acme", "globex"),
        ("SELECT 1 FROM events", "", "acme globex initech"),
        ("SELECT 1 FROM merge(REGEXP('.'), 'events')", "acme", "acme globex initech"),
        ("SELECT 1 FROM `\\x67lobex`.events", "acme", "acme globex initech"),
    ],
)
def test_a_namesake_in_another_database_has_no_say_in_a_plan(text, database, found):
    tables, _ = INDEX.found_in(text, database)
    assert [name.database for name in tables] == found.split()
