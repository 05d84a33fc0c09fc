"""A statement for each kind in the table of verdicts that can reach a row, and for some others.

{t} is the table that holds the hot rows, {other} one like it, {where} a predicate, {partition} a
partition's id, and {cold} that of a partition with a cold row.
"""

# Their outcome is the same on a plain table, whatever its parts.
COMPARABLE = {
    "DELETE": "DELETE FROM {t} WHERE {where}",
    "ALTER DELETE": "ALTER TABLE {t} DELETE IN PARTITION ID '{partition}' WHERE {where}",
    "ALTER UPDATE": "ALTER TABLE {t} UPDATE v = v + 100 WHERE {where}",
    "TRUNCATE TABLE": "TRUNCATE TABLE {t}",
    "ALTER DROP PARTITION": "ALTER TABLE {t} DROP PARTITION ID '{partition}'",
    "ALTER MOVE PARTITION TO TABLE": (
        "ALTER TABLE {t} MOVE PARTITION ID '{partition}' TO TABLE {other}"
    ),
    "ALTER REPLACE PARTITION": "ALTER TABLE {t} REPLACE PARTITION ID '{partition}' FROM {other}",
    "ALTER ATTACH PARTITION FROM": "ALTER TABLE {t} ATTACH PARTITION ID '{partition}' FROM {other}",
    "ALTER CLEAR COLUMN IN PARTITION": (
        "ALTER TABLE {t} CLEAR COLUMN v IN PARTITION ID '{partition}'"
    ),
    "OPTIMIZE DEDUPLICATE": "OPTIMIZE TABLE {t} PARTITION ID '{partition}' FINAL DEDUPLICATE",
    "OPTIMIZE": "OPTIMIZE TABLE {t} FINAL",
    "ALTER ADD INDEX": "ALTER TABLE {t} ADD INDEX IF NOT EXISTS by_id id TYPE set(9)",
    "ALTER COMMENT COLUMN": "ALTER TABLE {t} COMMENT COLUMN id 'a number'",
    "ALTER APPLY DELETED MASK": "ALTER TABLE {t} APPLY DELETED MASK",
    "ALTER REWRITE PARTS": "ALTER TABLE {t} REWRITE PARTS",
}
# Sent straight to ClickHouse, these have no one right outcome.
ONLY_THROUGH = {
    "UPDATE": "UPDATE {t} SET v = v * 2 + 1 WHERE {where}",
    "ALTER UPDATE, ALTER DELETE": (
        "ALTER TABLE {t} UPDATE v = v + 7 WHERE {where}, DELETE WHERE v = 9, UPDATE v = -v WHERE 1"
    ),
    "DELETE by a subquery": "DELETE FROM {t} WHERE id + 60 IN (SELECT id FROM {other})",
    "ALTER DELETE by its own rows": (
        "ALTER TABLE {t} DELETE WHERE id IN (SELECT max(id) FROM {t} GROUP BY toMonth(day))"
    ),
    "ALTER MATERIALIZE COLUMN IN PARTITION": (
        "ALTER TABLE {t} MATERIALIZE COLUMN y IN PARTITION ID '{partition}'"
    ),
    "ALTER DETACH PARTITION": "ALTER TABLE {t} DETACH PARTITION ID '{partition}'",
    "OPTIMIZE CLEANUP": "OPTIMIZE TABLE {t} FINAL CLEANUP",
    "CREATE TABLE CLONE AS": "CREATE OR REPLACE TABLE {other} CLONE AS {t}",
    "ALTER ATTACH PARTITION FROM it": (
        "ALTER TABLE {other} ATTACH PARTITION ID '{partition}' FROM {t}"
    ),
}
COPIES = {"CREATE TABLE CLONE AS", "ALTER ATTACH PARTITION FROM it"}
# What these do to rows that have not merged yet is not the same on any two tables.
DEPEND_ON_MERGES = {
    *("UPDATE", "ALTER UPDATE", "ALTER UPDATE, ALTER DELETE", "ALTER DELETE by its own rows"),
    *("ALTER CLEAR COLUMN IN PARTITION", "OPTIMIZE DEDUPLICATE"),
}

# For a table in place. After each of these sequences, {t} is there again.
_REBUILD = ["CREATE TABLE {t}_old AS {t}", "INSERT INTO {t}_old SELECT * FROM {t} WHERE id % 9"]
MIGRATIONS = {
    "RENAME TABLE": [
        "RENAME TABLE {t} TO {t}_old",
        "DELETE FROM {t}_old WHERE id % 7 = 0",
        "RENAME TABLE {t}_old TO {t}",
    ],
    "EXCHANGE TABLES": [*_REBUILD, "EXCHANGE TABLES {t} AND {t}_old", "DROP TABLE {t}_old SYNC"],
    "DROP TABLE": [*_REBUILD, "DROP TABLE {t} SYNC", "RENAME TABLE {t}_old TO {t}"],
    "UNDROP": ["DROP TABLE IF EXISTS {t}", "UNDROP TABLE {t}"],
    "DETACH TABLE": ["DETACH TABLE {t}", "ATTACH TABLE {t}"],
    "REPLACE TABLE": [
        *_REBUILD,
        "REPLACE TABLE {t} AS {t}_old",
        "INSERT INTO {t} SELECT * FROM {t}_old",
        "DROP TABLE {t}_old SYNC",
    ],
}

# These are refused on a table in place that has a cold row.
REFUSED = {
    "ALTER DROP PART": "ALTER TABLE {t} DROP PART '{cold}_1_1_0'",
    "ALTER DETACH PART": "ALTER TABLE {t} DETACH PART '{cold}_1_1_0'",
    "ALTER ATTACH PART": "ALTER TABLE {t} ATTACH PART '{cold}_1_1_0'",
    "ALTER DROP DETACHED PART": "ALTER TABLE {t} DROP DETACHED PART '{cold}_1_1_0'",
    "ALTER MOVE PART TO SHARD": "ALTER TABLE {t} MOVE PART '{cold}_1_1_0' TO SHARD '/other'",
    "ALTER ATTACH PARTITION": "ALTER TABLE {t} ATTACH PARTITION ID '{cold}'",
    "ALTER DROP DETACHED PARTITION": "ALTER TABLE {t} DROP DETACHED PARTITION ID '{cold}'",
    "ALTER MODIFY TTL": "ALTER TABLE {t} MODIFY TTL day + INTERVAL 1 DAY",
    "ALTER FREEZE": "ALTER TABLE {t} FREEZE",
    "CREATE MATERIALIZED VIEW REFRESH": (
        "CREATE MATERIALIZED VIEW {other}2 REFRESH EVERY 1 DAY TO {t} AS SELECT * FROM {other}"
    ),
    "RENAME DATABASE": "RENAME DATABASE db TO elsewhere",
    "TRUNCATE ALL TABLES": "TRUNCATE ALL TABLES FROM db",
    **{f"{verb} DATABASE": f"{verb} DATABASE db" for verb in ("DROP", "DETACH", "TRUNCATE")},
    **{
        f"{verb} {what.split()[0]}": f"{verb} {what} {direction} Memory('none')"
        for verb, direction in (("BACKUP", "TO"), ("SNAPSHOT", "TO"), ("RESTORE", "FROM"))
        for what in ("TABLE {t}", "DATABASE db", "ALL")
    },
}

# Each is a list of commands of ALTER TABLE, in which {x} is a column.
COLUMN_CHANGES = {
    "ALTER RENAME COLUMN": ["RENAME COLUMN {x} TO {x}x"],
    "ALTER DROP COLUMN": ["DROP COLUMN {x}", "ADD COLUMN {x} Int32 DEFAULT 2"],
    "ALTER ADD COLUMN": ["ADD COLUMN spare Int32 DEFAULT id", "DROP COLUMN spare"],
    "ALTER CLEAR COLUMN": ["CLEAR COLUMN {x}"],
    "ALTER MODIFY COLUMN": ["MODIFY COLUMN {x} {type}"],
    "ALTER MATERIALIZE COLUMN": [
        "DROP COLUMN {x}",
        "ADD COLUMN {x} Int32 DEFAULT id % 3 + 1",
        "MATERIALIZE COLUMN {x}",
        "MODIFY COLUMN {x} DEFAULT 2",
    ],
}
