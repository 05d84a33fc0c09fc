"""Every kind of statement that the server knows has a verdict."""

import re
from pathlib import Path

import pytest

from hybridproxy.model import TableName
from hybridproxy.sql.ddl import parse_commands
from hybridproxy.statements.effects import effects_of_mutation, effects_of_statement
from hybridproxy.statements.marks import ACCOUNTED
from hybridproxy.statements.partitions import partition_id
from hybridproxy.statements.verdicts import RULES
from hybridproxy.statements.volatility import depends_on

# The kinds that each privilege on a table stands for, where they are not named alike.
KINDS_OF_PRIVILEGES = {
    "dictGet": ["SELECT"],
    "TRUNCATE": ["TRUNCATE TABLE"],
    "BACKUP": ["BACKUP TABLE"],
    "DROP VIEW": ["DROP TABLE"],
    "DROP DICTIONARY": ["DROP TABLE"],
    "ALTER ORDER BY": ["ALTER MODIFY ORDER BY"],
    "ALTER SAMPLE BY": ["ALTER MODIFY SAMPLE BY", "ALTER REMOVE SAMPLE BY"],
    "ALTER TTL": ["ALTER MODIFY TTL", "ALTER REMOVE TTL"],
    "ALTER SETTINGS": ["ALTER MODIFY SETTING", "ALTER RESET SETTING"],
    "ALTER FREEZE PARTITION": ["ALTER FREEZE", "ALTER UNFREEZE"],
    "ALTER MODIFY DATABASE COMMENT": ["ALTER DATABASE"],
    "ALTER DATABASE SETTINGS": ["ALTER DATABASE"],
}


def expected_words(node, start):
    """The keywords that the server's syntax error offers after `start`."""
    offered = node.request(f"{start} zzz").text.partition("Expected one of: ")[2]
    words = {
        each for each in re.split(r", |\. ", offered) if re.fullmatch(r"[A-Z]+( [A-Z]+)*", each)
    }
    assert len(words) > 5, offered
    return words


def has_verdict(kind):
    return any(f"{known} ".startswith(f"{kind} ") for known in RULES)


def test_each_command_of_the_servers_alter_grammar_has_a_verdict(node):
    words = expected_words(node, "ALTER TABLE t") - {"ON", "ALTER COLUMN"}
    assert sorted(each for each in words if f"ALTER {each}" not in RULES) == []


def test_each_first_word_that_the_server_takes_has_a_verdict(node):
    synonyms = {"WITH", "FROM", "DESC", "BEGIN", "START", "COMMIT", "ROLLBACK"}
    verbs = {each.split()[0] for each in expected_words(node, "")} - synonyms
    assert sorted(verb for verb in verbs if not has_verdict(verb)) == []


@pytest.mark.parametrize("verb", ["CREATE", "ALTER", "DROP"])
def test_each_kind_of_object_has_a_verdict(node, verb):
    modifiers = {"OR REPLACE", "TEMPORARY", "DEFINER", "SQL SECURITY", "UNIQUE", "ALL", "TABLES"}
    synonyms = {"POLICY", "PROFILE", "INDEX", "TABLE", "VIEW", "DICTIONARY"}
    objects = expected_words(node, verb) - modifiers - synonyms
    assert sorted(each for each in objects if not has_verdict(f"{verb} {each}")) == []


def test_each_privilege_on_a_table_has_a_verdict(node):
    levels = "'DATABASE', 'TABLE', 'VIEW', 'DICTIONARY', 'COLUMN'"
    privileges = node.sql(f"SELECT privilege FROM system.privileges WHERE level IN ({levels})")
    kinds = set()
    for privilege in privileges.splitlines():
        if privilege.startswith(("SHOW", "SYSTEM")):
            kinds.add(privilege.split()[0])
        else:
            kinds.update(
                KINDS_OF_PRIVILEGES.get(privilege, [privilege.replace("ALTER VIEW", "ALTER")])
            )
    assert len(kinds) > 50
    assert sorted(kinds - RULES.keys()) == []


def test_the_manual_lists_each_command_of_alter():
    page = (Path(__file__).parents[2] / "docs/statements.md").read_text()
    words = {word for kind in RULES for word in kind.split()}
    assert sorted(word for word in words if not re.search(rf"\b{word}\b", page)) == []


@pytest.mark.parametrize(
    ("statement", "kinds"),
    [
        (
            "ALTER TABLE t ON CLUSTER '{c}' (MODIFY SETTING a = 1, b = 'x'), (DELETE WHERE 1) "
            "SETTINGS c = 2;",
            ["ALTER MODIFY SETTING", "ALTER DELETE"],
        ),
        (
            "ALTER TABLE t DROP PARTITION ALL, ADD STATISTICS a, b TYPE uniq, tdigest",
            ["ALTER DROP PARTITION", "ALTER ADD STATISTICS"],
        ),
        (
            "alter table t (add projection p (select a, count() group by a)), (drop part 'x')",
            ["ALTER ADD PROJECTION", "ALTER DROP PART"],
        ),
        (
            "ALTER TABLE t ADD COLUMN n.a Array(Tuple(a Int8, b Enum('x' = 1))) AFTER b, "
            "ALTER COLUMN c TYPE Int8 NULL COMMENT 'x', MODIFY COLUMN e REMOVE TTL",
            ["ALTER ADD COLUMN", "ALTER MODIFY COLUMN", "ALTER MODIFY COLUMN"],
        ),
        (
            "ALTER TABLE t (MODIFY TTL d GROUP BY a, b SET v = max(v)), (UPDATE a = 1 WHERE b)",
            ["ALTER MODIFY TTL", "ALTER UPDATE"],
        ),
        ("SELECT 1 PARALLEL WITH DROP TABLE a, b SYNC", ["SELECT", "DROP TABLE", "DROP TABLE"]),
        ("INSERT INTO t FORMAT CSV 'PARALLEL WITH DROP TABLE t", ["INSERT"]),
        (
            "CREATE OR REPLACE TABLE t ENGINE = Log AS SELECT 1",
            ["REPLACE TABLE", "CREATE TABLE AS SELECT"],
        ),
        ("CREATE TABLE a ON CLUSTER c CLONE AS t", ["CREATE TABLE CLONE AS"]),
        (
            "CREATE MATERIALIZED VIEW v REFRESH EVERY 1 HOUR TO t AS SELECT 1",
            ["CREATE MATERIALIZED VIEW REFRESH"],
        ),
        ("CREATE INDEX i ON t (a) TYPE minmax", ["ALTER ADD INDEX"]),
        (
            "BACKUP TABLE t PARTITIONS 1, DATABASE d EXCEPT TABLES a, b TO File('x') ASYNC",
            ["BACKUP TABLE", "BACKUP DATABASE"],
        ),
    ],
)
def test_a_statement_is_split_into_its_commands(node, statement, kinds):
    assert [command.kind for command in parse_commands(statement)] == kinds
    if not statement.startswith("INSERT"):
        node.sql("SELECT formatQuery({text:String})", param_text=statement)


@pytest.mark.parametrize(
    ("statement", "deletes"),
    [
        ("DELETE FROM t WHERE s = 'O''Brien' -- why", ["s = 'O''Brien'"]),
        ("ALTER TABLE db.t DELETE IN PARTITION 202501 WHERE 1", ["(toYYYYMM(d) = 202501) AND (1)"]),
        ("ALTER TABLE t DROP PARTITION ID '202501'", ["partitionID(toYYYYMM(d)) = '202501'"]),
        ("EXECUTE AS bob TRUNCATE t", ["1"]),
        ("TRUNCATE ALL TABLES FROM db NOT LIKE 'x%'", ["1"]),
        (
            "ALTER TABLE t DROP PART '202501_1_1_0', DETACH PARTITION 202502",
            ["", "toYYYYMM(d) = 202502"],
        ),
        ("TRUNCATE ALL TABLES FROM db LIKE 'x%'", []),
        ("TRUNCATE other.t", []),
        ("ALTER TABLE other MOVE PARTITION 202501 TO TABLE t", []),
        ("ALTER TABLE t MODIFY TTL d TO VOLUME 'slow', DROP COLUMN v", []),
    ],
)
def test_what_a_statement_deletes(statement, deletes):
    effects = effects_of_statement(statement, [TableName("db", "t")], "toYYYYMM(d)", "db")
    assert all(effect.understood for effect in effects)
    assert [effect.removes for effect in effects] == deletes


@pytest.mark.parametrize("statement", ["DELETE FROM t WHERE s = 'O'Brien'", "ALTER TABLE t SHRED"])
def test_no_row_is_known_to_go_by_what_is_not_understood(statement):
    [effect] = effects_of_statement(statement, [TableName("db", "t")], "", "db")
    assert (effect.understood, effect.predicate, effect.removes) == (False, "1", "")


def test_mutations_are_read_as_the_server_lists_them(node):
    key = "(toYYYYMM(d), n % 200)"
    node.sql(
        f"CREATE TABLE db.m (d Date, n Int32) ENGINE = MergeTree PARTITION BY {key} ORDER BY d"
    )
    node.sql("INSERT INTO db.m SELECT toDate('2025-01-01'), -199")
    assert node.sql(f"SELECT _partition_id = {partition_id(key)} FROM db.m") == "1\n"
    node.sql("DELETE FROM db.m IN PARTITION (202501, 57) WHERE n = 0")
    node.sql(f"ALTER TABLE db.m DELETE WHERE (n = 0 OR n = 1) AND {ACCOUNTED}")
    listed = "SELECT command FROM system.mutations WHERE table = 'm' ORDER BY mutation_id"
    [light], [marked] = (
        effects_of_mutation(command, key)
        for command in node.sql(f"{listed} FORMAT TSVRaw").splitlines()
    )
    assert marked.removes.endswith(ACCOUNTED)
    assert light.removes == "(toYYYYMM(d) = 202501 AND moduloLegacy(n, 200) = 57) AND (n = 0)"


@pytest.mark.parametrize(
    ("predicate", "found"),
    [
        ("lower(s) LIKE 'a%' AND id IN (1, 2)", set()),
        ("RAND() % 10 = 0", {"volatile"}),
        ("d < Current_Date", {"clock"}),
        ("id IN gone OR dictHas('d', id)", {"subquery"}),
        ("id IN (SELECT 1 WHERE NOW() > 0)", {"subquery", "clock"}),
    ],
)
def test_what_a_predicate_depends_on(predicate, found):
    assert depends_on(predicate) == found
