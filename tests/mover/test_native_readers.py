"""Native clients of a table whose rows move."""

import pytest
from clickhouse_driver import errors

from tests.support.native import driver
from tests.support.proxy import NATIVE, proxy

pytestmark = pytest.mark.slow


def test_a_late_row_is_in_the_next_answer(tiering):
    """The plan that was made without late rows is already running when that turns out."""
    table = tiering(in_place=True).fill()
    table.move("2025-03-01")
    table.trim()
    statement = "SELECT day, id, repeat(note, 300) FROM {} ORDER BY ALL"
    with (
        proxy(table.config() | NATIVE, table.folder) as hybrid,
        driver(table.nodes[0]) as plain,
        driver(hybrid, compression="lz4") as ours,
    ):
        for number in range(3):
            for _ in range(2):
                expected = plain.execute(statement.format(table.plain))
                assert ours.execute(statement.format(table.name)) == expected
            table.insert(f"('2025-0{number + 1}-15', {10**6 + number}, 'late')")


def test_the_first_trim_tells_a_native_reader_where_to_go(tiering):
    table = tiering(in_place=True).fill()
    with driver(table.nodes[0]) as direct:
        direct.execute(f"SELECT sum(id) FROM {table.name}")
    said = table.move("2025-03-01", "--dry-run")
    assert "some by the native protocol" in said and "native_listen" in said, said


def test_a_table_that_is_named_late_in_a_long_insert_is_noticed(tiering):
    table = tiering(in_place=True).fill()
    table.move("2025-03-01")
    table.trim()
    select = f"SELECT count() + empty('{'x' * 300_000}') FROM {table.name}"
    statement, longer = f"INSERT INTO FUNCTION null('n UInt64') {select}", {"max_query_size": 10**6}
    with proxy(table.config() | NATIVE, table.folder) as hybrid, driver(hybrid) as client:
        assert "only its hot rows" in hybrid.request(statement, longer).text
        with pytest.raises(errors.ServerException, match="only its hot rows"):
            client.execute(statement, settings=longer)
