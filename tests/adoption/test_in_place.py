"""Through the proxy, a table that keeps its name shows all its rows or says why it cannot."""

import re

import pytest

from hybridproxy.embedded.node import wait_until
from tests.mover.tiering import STEADY
from tests.support.proxy import proxy

NAME = "db.served_local"
FILTER = "<databases><db><fenced_local><filter>id % 2 = 0</filter></fenced_local></db></databases>"


@pytest.fixture(scope="module")
def table(tiering):
    table = tiering("served", in_place=True, keys=STEADY)
    table.fill()
    table.move("2025-03-15")
    table.trim()
    for stem, source in [("served", NAME), ("plain", table.plain)]:
        table.sql(
            f"CREATE VIEW db.{stem}_days AS SELECT day, count() AS n FROM {source} GROUP BY day"
        )
        table.sql(f"CREATE VIEW db.{stem}_total AS SELECT sum(n) AS n FROM db.{stem}_days")
        table.sql(
            f"CREATE VIEW db.{stem}_since AS SELECT id, note = {{note:String}} AS hit, "
            f"id + {{n:UInt8}} FROM {source} WHERE day >= {{day:Date}} "
            "AND id IN {ids:Array(Int32)}"
        )
    table.sql(f"CREATE TABLE db.merged AS {NAME} ENGINE = Merge(db, '^served_local$')")
    table.sql(f"CREATE FUNCTION how_many AS () -> (SELECT count() FROM {NAME})")
    return table


@pytest.fixture(scope="module")
def hybrid(table):
    with proxy(table.config(), table.folder) as started:
        yield started


@pytest.mark.parametrize(
    "query",
    [
        "SELECT db.served_local.note, count() FROM db.served_local WHERE id < 3 GROUP BY 1 "
        "ORDER BY 1",
        "SELECT count() FROM numbers(50) n JOIN db.served_local t ON n.number = t.id",
        "SELECT count() FROM numbers(900) WHERE number IN (SELECT id FROM db.served_local)",
        "SELECT (SELECT min(day) FROM db.served_local) AS first",
        "SELECT count() FROM db.served_local SETTINGS enable_analyzer = 0",
        "SELECT max(db.served_days.n), count() FROM db.served_days",
        "SELECT t.n FROM db.served_total AS t",
        "SELECT * FROM db.served_since(day = '2025-01-02', note = '11', n = 1 + 2, "
        "ids = [1, 11, 1100]) ORDER BY id FORMAT TSVWithNamesAndTypes",
        "SELECT sum(served_since.id) FROM served_since(day = toDate('2025-01-01') + 1, note = '', "
        "n = 0, ids = [1, 11, 1100])",
        "WITH served_local AS (SELECT 1 AS id) SELECT sum(id) FROM served_local",
    ],
)
def test_every_read_sees_all_rows(table, hybrid, query):
    plain = re.sub(r"served_(days|total|since)", r"plain_\1", query.replace(NAME, table.plain))
    assert hybrid.sql(query, database="db") == table.sql(plain, database="db")


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT count() FROM merge('db', 'served_l.*l$')",
        "SELECT count() FROM db.merged",
        "CREATE MATERIALIZED VIEW db.m ENGINE = Memory AS SELECT p.id FROM db.served_plain p "
        "JOIN db.served_local USING id",
        "CREATE DICTIONARY db.d (id UInt64) PRIMARY KEY id LAYOUT(HASHED()) LIFETIME(0) "
        "SOURCE(CLICKHOUSE(QUERY 'SELECT id FROM db.served_local'))",
        "EXECUTE AS default SELECT count() FROM db.served_local",
        "SELECT how_many()",
        "SELECT count() FROM view(SELECT * FROM db.served_local)",
        "SELECT count() FROM cluster(main, db, served_local)",
        "SELECT (toDate('2025-01-01'), 1, '1') IN db.served_local",
        "SELECT count() FROM db.served_local WHERE " + "(" * 120 + "1" + ")" * 120,
        "CREATE MATERIALIZED VIEW db.m ENGINE = Memory POPULATE AS SELECT id FROM db.served_local",
    ],
)
def test_what_would_reach_hot_rows_alone_is_refused(table, hybrid, statement):
    reply = hybrid.request(statement)
    assert reply.status != 200 and f"{NAME}__all" in reply.text, reply.text
    table.assert_right()


def test_a_table_that_is_named_past_the_limit_of_a_statement_is_not_read_in_part(hybrid):
    query = f"SELECT count() /* {' ' * 9 * 2**20} */ FROM {NAME}"
    assert "max_statement_size" in hybrid.request(query, {"max_query_size": str(2**24)}).text


def test_a_mutation_of_another_table_reads_all_rows(hybrid):
    hybrid.sql("CREATE TABLE db.ids ENGINE = MergeTree ORDER BY id AS SELECT 5 AS id")
    hybrid.sql(f"DELETE FROM db.ids WHERE id IN (SELECT id FROM {NAME})")
    assert hybrid.sql("SELECT count() FROM db.ids") == "0\n"


def test_a_hot_query_is_sent_as_it_came_and_the_printed_grants_are_enough(table, hybrid):
    query = f"SELECT count() FROM {NAME} WHERE day >= '2025-04-01'"
    login = {"user": "narrow", "password": "narrow"}
    assert hybrid.sql(query, query_id="hot", **login) == "300\n"
    table.flush_log()
    assert (
        table.sql(
            "SELECT DISTINCT query FROM system.query_log WHERE query_id = 'hot' FORMAT TSVRaw"
        ).strip()
        == query
    )
    total = table.sql(f"SELECT count() FROM {table.plain}")
    assert hybrid.sql(f"SELECT count() FROM {NAME}", **login) == total


def test_writes_and_ddl_are_the_real_tables(table, hybrid):
    for statement in (
        "INSERT INTO {} VALUES ('2025-05-01', 5000, 'new')",
        "DELETE FROM {} WHERE id = 1150",
        "ALTER TABLE {} DROP PARTITION 202505",
        "INSERT INTO {0} SELECT day + 400, id, note FROM {0} WHERE id < 5",
    ):
        hybrid.sql(statement.format(NAME), async_insert="0")
        table.sql(statement.format(table.plain), async_insert="0")
    table.assert_right()
    assert "ENGINE = MergeTree" in hybrid.sql(f"SHOW CREATE {NAME}")
    hybrid.sql(f"CREATE VIEW db.fresh AS SELECT count() FROM {NAME}")
    assert hybrid.sql("SELECT * FROM db.fresh") == table.sql(f"SELECT count() FROM {table.plain}")


def test_a_sessions_parameters_are_part_of_the_plan(table, hybrid):
    query = "SELECT count() FROM {t:Identifier} WHERE day < {d:Date} AND id < {n:UInt8}"
    session = {"session_id": "s", "database": "db"}
    hybrid.sql("SET param_t = 'served_local'", **session)
    for day, below, expected in [
        ("2025-01-02", 200, 10),
        ("2025-02-01", 200, 200),
        ("2025-02-01", 7, 7),
    ]:
        hybrid.sql(f"SET param_d = '{day}', param_n = {below}", **session)
        assert hybrid.sql(query, **session) == f"{expected}\n"


def test_side_queries_leave_a_callers_quota_and_lock_out_alone(hybrid):
    query = f"SELECT note, count() FROM {NAME} WHERE day < toDate('2025-02-01') + {{}} GROUP BY 1"
    for number in range(11):
        reply = hybrid.request(query.format(number), {"user": "metered", "password": "metered"})
        assert (reply.status, reply.headers["x-hybrid-plan"]) == (200, "single")
    for _ in range(3):
        assert (
            "AUTHENTICATION_FAILED"
            in hybrid.request(query.format(0), {"user": "typist", "password": "x"}).text
        )
    hybrid.sql(query.format(0), user="typist", password="typist")


@pytest.mark.slow
def test_a_row_policy_that_is_added_after_the_move_holds_for_cold_rows(node, tiering):
    table = tiering("fenced").fill()
    table.move("2025-03-01")
    table.trim()
    table.insert("('2025-01-02', 9001, 'late'), ('2025-01-02', 9002, 'late')")
    login, query = {"user": "fenced", "password": "fenced"}, "SELECT count(), sum(id % 2) FROM {}"
    with proxy(table.config(), table.folder) as hybrid:
        assert hybrid.sql(query.format(table.name), **login) == "1202\t601\n"
        node.users = node.users.replace("</fenced>", f"{FILTER}</fenced>")
        node.stop()
        node.start()
        wait_until(hybrid.answers, "ClickHouse to be back")
        assert hybrid.sql(query.format(table.name), **login) == "601\t0\n"
        table.move("2025-04-01")
        assert hybrid.sql(query.format(table.name)) == "1202\t601\n"
    for name in table.sql("SHOW TABLES FROM db LIKE 'fenced%' ").split():
        reply = node.request(f"SELECT sum(id % 2) FROM db.{name}", login)
        assert reply.status != 200 or reply.text == "0\n" or name == "fenced_plain", name
