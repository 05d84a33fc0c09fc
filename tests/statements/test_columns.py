"""After any change of columns, cold values are the plain table's, in the lake itself."""

import pytest

from tests.statements.served import serving, tiered

pytestmark = pytest.mark.slow

SEQUENCES = {
    "materialized": [
        "ALTER TABLE $T ADD COLUMN label String DEFAULT concat('group ', note)",
        "ALTER TABLE $T MATERIALIZE COLUMN label",
        "ALTER TABLE $T MODIFY COLUMN label REMOVE DEFAULT",
        "ALTER TABLE $T DROP COLUMN note",
    ],
    "retyped": [
        "ALTER TABLE $T MODIFY COLUMN v UInt8",
        "ALTER TABLE $T MODIFY COLUMN v UInt32",
        "ALTER TABLE $T MODIFY COLUMN note UInt16",
        "ALTER TABLE $T UPDATE note = note + 300 WHERE id % 2",
        "ALTER TABLE $T MODIFY COLUMN note String",
    ],
    "reused": [
        "ALTER TABLE $T RENAME COLUMN v TO w",
        "ALTER TABLE $T ADD COLUMN v UInt32 DEFAULT w + 1",
        "ALTER TABLE $T UPDATE v = 0 WHERE id % 3 = 0",
        "ALTER TABLE $T DROP COLUMN note",
        "ALTER TABLE $T ADD COLUMN note String",
    ],
    "defaults": [
        "ALTER TABLE $T ADD COLUMN rate UInt8 DEFAULT 1",
        "ALTER TABLE $T MATERIALIZE COLUMN rate",
        "ALTER TABLE $T MODIFY COLUMN rate DEFAULT 2",
        "ALTER TABLE $T ADD COLUMN twice UInt64 DEFAULT v * 2",
        "ALTER TABLE $T UPDATE v = v + 1 WHERE 1",
        "ALTER TABLE $T CLEAR COLUMN rate",
    ],
}


@pytest.mark.parametrize("statements", SEQUENCES.values(), ids=SEQUENCES)
def test_cold_values_are_those_of_a_plain_table(make, statements):
    with serving(tiered(make())) as served:
        for statement in statements:
            served.run(statement)
            served.assert_right()
        served.assert_right_in_the_lake()


def test_a_type_that_a_cold_value_does_not_fit_is_refused_first(make):
    table = make()
    table.insert("('2025-01-01', 0, 0, 'no number')")
    with serving(tiered(table)) as served:
        assert served.ask("ALTER TABLE $T MODIFY COLUMN note UInt16").status != 200
        assert "String" in table.sql(f"SELECT toTypeName(note) FROM {table.local} LIMIT 1")
        served.assert_right()
