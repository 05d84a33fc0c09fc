"""A statement is carried out on the whole table, or it is refused and changes nothing."""

import pytest

from hybridproxy.embedded.node import wait_until
from hybridproxy.statements.marks import ACCOUNTED
from tests.mover.tiering import STEADY, Tiering
from tests.support.proxy import proxy

EV = "db.ev_local"
TENANT = {"user": "tenant", "password": "tenant"}
FAR_ROWS = "SELECT toDate32('1965-01-01') + number * 8000, number, '' FROM numbers(12)"
NEAR_ROWS = "SELECT toDateTime64('2025-01-01', 3) + number * 86400, number, '' FROM numbers(120)"


@pytest.fixture(scope="module")
def tables(node):
    def make(stem, rows=(), watermark="2025-03-15", cluster="", in_place=True, **options):
        table = Tiering([node], stem, cluster=cluster, in_place=in_place, keys=STEADY, **options)
        table.catalog = {
            "type": "sql",
            "uri": f"sqlite:///{node.folder}/catalog.db",
            "warehouse": f"file://{node.folder}/warehouse",
        }
        table.create().fill(*rows, by="0")
        if watermark:
            table.move(watermark)
        return table

    by_year = "MergeTree PARTITION BY toYear(day) ORDER BY id"
    found = {
        "ev": make("ev"),
        "named": make("named", in_place=False),
        "spread": make("spread", cluster="main"),
        "unmoved": make("unmoved", watermark=""),
        "far": make(
            "far",
            [FAR_ROWS],
            "2000-01-01",
            columns="day Date32, id UInt64, note String",
            engine=by_year,
            start="1900-01-01",
        ),
        "near": make(
            "near", [NEAR_ROWS], columns="day DateTime64(3), id UInt64, note String", engine=by_year
        ),
    }
    node.sql(f"CREATE TABLE db.other AS {EV}")
    node.sql("INSERT INTO db.other VALUES ('2025-01-05', 1150, 'x')")
    return found


@pytest.fixture(scope="module")
def hybrid(tables):
    config = tables["ev"].config()
    for table in tables.values():
        config["tables"] |= table.config()["tables"]
    with proxy(config, tables["ev"].folder) as started:
        yield started


def refusal(hybrid, statement, **params):
    reply = hybrid.request(statement, {"database": "db", **params})
    assert "NOT_IMPLEMENTED" in reply.text, reply.text
    return reply.text


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE ev_local DROP PART '202501_1_1_0'",
        "ALTER TABLE other REPLACE PARTITION ALL FROM ev_local",
        "DELETE FROM spread_local WHERE id NOT IN (SELECT id FROM spread_local)",
        "ALTER TABLE ev_local MODIFY TTL day + INTERVAL 1 DAY",
        "ALTER TABLE ev_local MODIFY COLUMN note String TTL day + INTERVAL 1 DAY",
        "ALTER TABLE ev_local MODIFY COLUMN note FixedString(2)",
        "ALTER TABLE ev_local FREEZE",
        "ALTER TABLE {name:Identifier} FREEZE",
        "CREATE MATERIALIZED VIEW m REFRESH EVERY 1 DAY TO ev_local AS SELECT * FROM other",
        "SELECT 1 PARALLEL WITH TRUNCATE ev_local",
        "EXECUTE AS tenant DELETE FROM ev_local WHERE id = 99999",
        "DROP DATABASE db",
        "RENAME DATABASE db TO elsewhere",
        "TRUNCATE ALL TABLES FROM db LIKE 'e_\\_local'",
        "BACKUP DATABASE db TO Null",
        "BACKUP ALL TO Null",
        "RESTORE TABLE other AS ev_local FROM Memory('x')",
        "DROP VIEW ev_local__all",
        "DROP TABLE named",
        "BACKUP TABLE named TO Null",
        "TRUNCATE named_local",
        "ALTER TABLE spread_hot DELETE WHERE id = 5",
        "RENAME TABLE spread_hot TO elsewhere",
        "SELECT count() FROM spread_local",
    ],
)
def test_what_would_not_reach_cold_rows_is_refused(hybrid, statement):
    refusal(hybrid, statement, param_name="ev_local")


def test_the_lake_takes_no_insert_past_its_catalog(node, hybrid):
    lake = node.sql("SHOW TABLES FROM db LIKE 'named__cold__source%'").split()[0]
    assert "belongs to db.named" in refusal(hybrid, f"INSERT INTO {lake} FORMAT CSV\n")


@pytest.mark.parametrize("hiding", [{"final": "1", "limit": "1", "offset": "1"}, TENANT])
def test_the_callers_view_of_the_rows_does_not_hide_them_from_the_check(hybrid, hiding):
    refusal(hybrid, "SELECT 1 PARALLEL WITH ALTER TABLE ev_local DELETE WHERE id = 5", **hiding)
    hybrid.sql(f"ALTER TABLE {EV} DELETE WHERE day > '2025-04-01' AND id = 5", **hiding)


@pytest.mark.parametrize(
    "statement", [f"DELETE FROM {EV} WHERE note = 'O'Brien'", f"SELECT id FORM {EV}"]
)
def test_a_typo_gets_the_servers_own_error(node, hybrid, statement):
    ours, theirs = hybrid.request(statement), node.request(statement)
    assert (ours.status, ours.text[:70]) == (theirs.status, theirs.text[:70])
    assert "hybridproxy" not in ours.text


@pytest.mark.slow
def test_what_needs_no_cold_row_is_carried_out(node, tables, hybrid):
    table = tables["ev"]
    for statement in (
        "ALTER TABLE {} DELETE IN PARTITION 202505 WHERE 1",
        "DELETE FROM {} WHERE id IN (SELECT id FROM db.other) -- only a hot row",
        "ALTER TABLE {} UPDATE note = '7' WHERE _partition_id = '202504' AND id % 2 = 0",
        "ALTER TABLE {} DROP PARTITION ID '202504'",
        "ALTER TABLE {} ADD INDEX i note TYPE set(3), COMMENT COLUMN id 'a number'",
        "ALTER TABLE {} MODIFY TTL day + INTERVAL 1 DAY RECOMPRESS CODEC(ZSTD)",
        "ALTER TABLE {} ADD COLUMN label String MATERIALIZED concat('n', toString(id))",
        "ALTER TABLE {} MATERIALIZE COLUMN label",
        "OPTIMIZE TABLE {} FINAL",
        "BACKUP TABLE {} PARTITION 202506 TO Null",
        "BACKUP TABLE {} TO Null SETTINGS structure_only = 1",
    ):
        hybrid.sql(statement.format(EV), mutations_sync="2")
        node.sql(statement.format(table.plain), mutations_sync="2")
    query = "SELECT count(), sum(cityHash64(*, label)) FROM {}"
    assert hybrid.sql(query.format(EV)) == node.sql(query.format(table.plain))
    mutations = "SELECT command FROM system.mutations WHERE table = 'ev_local' FORMAT TSVRaw"
    assert all(ACCOUNTED in each for each in node.sql(mutations).splitlines() if "WHERE" in each)


def test_a_table_without_cold_rows_takes_any_statement(hybrid):
    hybrid.sql("CREATE TABLE db.unmoved_twin CLONE AS db.unmoved_local")
    hybrid.sql("TRUNCATE db.unmoved_local")
    assert hybrid.sql("SELECT count() FROM db.unmoved_local") == "0\n"


def test_a_temporary_table_of_the_same_name_may_be_dropped(hybrid):
    session = {"session_id": "temporary", "database": "db"}
    hybrid.sql("CREATE TEMPORARY TABLE ev_local (x UInt8)", **session)
    hybrid.sql("DROP TABLE ev_local", **session)
    assert hybrid.sql("SELECT count() FROM ev_local WHERE id < 310", **session) == "310\n"


def test_a_cold_row_has_its_partition_id(node, tables, hybrid):
    query = (
        "SELECT _partition_id, count() FROM {} GROUP BY 1 ORDER BY 1 FORMAT TSVWithNamesAndTypes"
    )
    assert hybrid.sql(query.format("db.named")) == node.sql(query.format(tables["named"].plain))


def test_a_token_function_on_the_view_does_not_lose_the_tokenizer(node, tables, hybrid):
    index = "ADD INDEX words note TYPE text(tokenizer = ngrams(2))"
    for name in ("named_plain", "named_local"):
        hybrid.sql(f"ALTER TABLE db.{name} {index}, MATERIALIZE INDEX words", mutations_sync="1")
    query = "SELECT count() FROM {} WHERE hasAnyTokens(note, '12')"
    assert hybrid.sql(query.format("db.named")) == node.sql(query.format("db.named_plain"))
    assert "tokenizer" in refusal(hybrid, query.format("named") + " AND note SIMILAR TO '%'")
    hybrid.sql(f"ALTER TABLE db.far_local {index}")
    assert "tokenizer" in refusal(hybrid, query.format("far_local__all"))
    hybrid.sql(query.format("db.far_local__all").replace("'12'", "'12', 'ngrams(2)'"))


@pytest.mark.parametrize(
    "condition",
    [
        "toDate(day) >= '2020-01-01'",
        "toDate(day) < '1999-01-01'",
        "toDateTime(day) BETWEEN '2090-01-01' AND '2105-01-01'",
        "toStartOfMonth(day) < '1995-01-01'",
        "CAST(day AS Date) IN ('2144-06-07', '2025-01-01')",
    ],
)
def test_a_function_that_wraps_round_prunes_no_row(node, tables, hybrid, condition):
    every_row = f"SELECT countIf({condition}) FROM {tables['far'].plain}"
    assert hybrid.sql(f"SELECT count() FROM db.far_local WHERE {condition}") == node.sql(every_row)


def test_statistics_let_such_a_function_prune_until_a_far_date_comes_late(tables, hybrid):
    query = "SELECT count() FROM db.near_local WHERE toDate(day) >= '2025-04-01'"

    def is_pruned():
        reply = hybrid.request(query)
        assert reply.text == "30\n"
        return reply.headers["x-hybrid-segments"] == "hot"

    wait_until(is_pruned, "the snapshot", 30)
    tables["near"].insert("('1965-01-01 00:00:00', 1, '')")
    assert hybrid.sql(query) == tables["near"].sql(query.replace("local", "plain"))
