"""The one table of what each kind of statement does to a tiered table.

A kind that is not listed is refused. docs/statements.md gives the same table for users.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Verdict(enum.Enum):
    READS_WHOLE = "reads it whole"
    CHANGES_WHOLE = "changes it whole"
    TOUCHES_NO_ROW = "touches no row"
    REFUSED = "refused"


class Reach(enum.Enum):
    """What a command would do to cold rows, if they lay in the hot table."""

    NOTHING = enum.auto()
    DELETES = enum.auto()  # those of its predicate and partitions
    REWRITES = enum.auto()  # the same, but they stay, with other values
    COPIES = enum.auto()  # those of its partitions, part by part
    ATTACHES = enum.auto()  # it adds parts beside them, which must not pass for a restore
    DETACHED = enum.auto()  # it works on detached parts, and a trim's may be among them
    COLUMN = enum.auto()  # it changes a column's definition
    EXPIRY = enum.auto()  # it changes when rows expire
    TABLE = enum.auto()  # it removes, renames or replaces the table itself


class Rule(NamedTuple):
    """Where a command reaches a cold row, `ways.py` says how it is carried out, if it is."""

    verdict: Verdict
    reach: Reach = Reach.NOTHING
    other: Reach = Reach.NOTHING  # into the second table that it names
    instead: str = ""  # a way forward, where {view} and the hot {tables} are filled in


def _each(rule: Rule, *kinds: str) -> dict[str, Rule]:
    return dict.fromkeys(kinds, rule)


_READS, _CHANGES = Verdict.READS_WHOLE, Verdict.CHANGES_WHOLE
_HARMLESS = Rule(Verdict.TOUCHES_NO_ROW)
_COPY_BY_QUERY = "Copy the rows with INSERT INTO ... SELECT * FROM {view}"
_BACK_UP = (
    "Leave out {tables}, as EXCEPT TABLES does. Or send the statement straight to ClickHouse, and "
    "back up the Iceberg table too"
)
_FREEZE = "Send the statement straight to ClickHouse, and back up the Iceberg table too"
_RESTORE = "Restore it under another name, with AS, and insert the rows that are missing"
_KEEP_TOTAL = (
    "Set keep_total in the file to the same time, and then send the statement straight to "
    "ClickHouse"
)
_TABLES_FIRST = "First drop {tables} by itself, or rename it into another database"
_APPEND = "Give the view APPEND, or another table to write to"
_AFTER_TRIM = "Let hybridproxy trim finish, and then send the statement straight to ClickHouse"
_ENTITIES = (
    *("USER", "ROLE", "QUOTA", "ROW POLICY", "SETTINGS PROFILE", "TOKEN", "FUNCTION", "WORKLOAD"),
    *("RESOURCE", "NAMED COLLECTION", "HYPOTHETICAL"),
)

RULES: dict[str, Rule] = {
    # Queries. The planner rewrites them, or refuses those that it cannot.
    **_each(Rule(_READS), "SELECT", "EXPLAIN", "CREATE TABLE AS SELECT"),
    "INSERT": Rule(_CHANGES),
    "COPY": Rule(Verdict.REFUSED, instead="Use SELECT or INSERT"),
    # Rows
    **_each(Rule(_CHANGES, Reach.DELETES), "DELETE", "ALTER DELETE", "TRUNCATE TABLE"),
    **_each(Rule(_CHANGES, Reach.DELETES), "TRUNCATE ALL TABLES"),
    **_each(Rule(_CHANGES, Reach.REWRITES), "UPDATE", "ALTER UPDATE"),
    "ALTER CLEAR COLUMN IN PARTITION": Rule(_CHANGES, Reach.REWRITES),
    "ALTER MATERIALIZE COLUMN IN PARTITION": Rule(_CHANGES, Reach.REWRITES),
    **_each(Rule(_CHANGES, Reach.REWRITES), "OPTIMIZE DEDUPLICATE", "OPTIMIZE CLEANUP"),
    # Partitions
    **_each(Rule(_CHANGES, Reach.DELETES), "ALTER DROP PARTITION", "ALTER DROP PART"),
    **_each(Rule(_CHANGES, Reach.DELETES), "ALTER DETACH PARTITION", "ALTER DETACH PART"),
    "ALTER MOVE PARTITION TO TABLE": Rule(_CHANGES, Reach.DELETES, Reach.ATTACHES),
    "ALTER MOVE PART TO SHARD": Rule(_CHANGES, Reach.DELETES),
    "ALTER REPLACE PARTITION": Rule(_CHANGES, Reach.DELETES, Reach.COPIES, _COPY_BY_QUERY),
    "ALTER ATTACH PARTITION FROM": Rule(_CHANGES, Reach.ATTACHES, Reach.COPIES, _COPY_BY_QUERY),
    **_each(
        Rule(_CHANGES, Reach.DETACHED, instead=_AFTER_TRIM),
        *("ALTER ATTACH PARTITION", "ALTER ATTACH PART"),
        *("ALTER DROP DETACHED PARTITION", "ALTER DROP DETACHED PART"),
    ),
    **_each(_HARMLESS, "ALTER MOVE PARTITION", "ALTER MOVE PART", "ALTER FORGET PARTITION"),
    **_each(_HARMLESS, "ALTER FETCH PARTITION", "ALTER FETCH PART"),
    # Columns
    **_each(Rule(_CHANGES, Reach.COLUMN), "ALTER DROP COLUMN", "ALTER RENAME COLUMN"),
    **_each(Rule(_CHANGES, Reach.COLUMN), "ALTER ADD COLUMN", "ALTER MODIFY COLUMN"),
    **_each(Rule(_CHANGES, Reach.COLUMN), "ALTER CLEAR COLUMN", "ALTER MATERIALIZE COLUMN"),
    # Expiry
    "ALTER MODIFY TTL": Rule(_CHANGES, Reach.EXPIRY, instead=_KEEP_TOTAL),
    **_each(_HARMLESS, "ALTER REMOVE TTL", "ALTER MATERIALIZE TTL"),
    # How rows are stored and described
    **_each(
        _HARMLESS,
        *(f"ALTER {verb} INDEX" for verb in ("ADD", "DROP", "CLEAR", "MATERIALIZE")),
        *(f"ALTER {verb} CONSTRAINT" for verb in ("ADD", "DROP", "MODIFY")),
        *(
            f"ALTER {verb} {what}"
            for verb in ("ADD", "DROP", "MODIFY", "CLEAR", "MATERIALIZE")
            for what in ("PROJECTION", "STATISTICS")
        ),
        *("ALTER COMMENT COLUMN", "ALTER MODIFY COMMENT", "ALTER MODIFY ORDER BY"),
        *("ALTER MODIFY SAMPLE BY", "ALTER REMOVE SAMPLE BY"),
        *("ALTER MODIFY SETTING", "ALTER RESET SETTING", "ALTER DATABASE"),
        *("ALTER REWRITE PARTS", "ALTER APPLY DELETED MASK", "ALTER APPLY PATCHES", "OPTIMIZE"),
        *("ALTER UNFREEZE", "ALTER UNLOCK SNAPSHOT"),
    ),
    # These are for other engines. ClickHouse refuses them on a MergeTree.
    **_each(_HARMLESS, "ALTER MODIFY QUERY", "ALTER MODIFY REFRESH", "ALTER EXECUTE"),
    **_each(_HARMLESS, "ALTER MODIFY SQL SECURITY", "ALTER MODIFY DEFINER"),
    # The table itself
    **_each(Rule(_CHANGES, Reach.TABLE), "DROP TABLE", "DETACH TABLE", "REPLACE TABLE"),
    **_each(Rule(_CHANGES, Reach.TABLE, Reach.TABLE), "RENAME TABLE", "EXCHANGE TABLES"),
    **_each(
        Rule(_CHANGES, Reach.TABLE, instead=_TABLES_FIRST),
        *(f"{verb} DATABASE" for verb in ("DROP", "DETACH", "RENAME", "TRUNCATE")),
    ),
    **_each(_HARMLESS, "UNDROP TABLE", "ATTACH TABLE", "ATTACH DATABASE", "CREATE DATABASE"),
    # Copies
    "CREATE TABLE CLONE AS": Rule(_READS, other=Reach.COPIES, instead=_COPY_BY_QUERY),
    **_each(
        Rule(_READS, Reach.COPIES, instead=_BACK_UP),
        *(f"{v} {what}" for v in ("BACKUP", "SNAPSHOT") for what in ("TABLE", "DATABASE", "ALL")),
    ),
    "ALTER FREEZE": Rule(_READS, Reach.COPIES, instead=_FREEZE),
    **_each(
        Rule(_CHANGES, Reach.TABLE, instead=_RESTORE),
        *("RESTORE TABLE", "RESTORE DATABASE", "RESTORE ALL"),
    ),
    # Other objects. A query that reads one of them is rewritten or refused when it comes.
    **_each(_HARMLESS, "CREATE TABLE", "CREATE TABLE AS", "CREATE TABLE EMPTY AS SELECT"),
    **_each(_HARMLESS, "CREATE VIEW", "ATTACH VIEW", "ATTACH DICTIONARY"),
    **_each(_HARMLESS, "CREATE MATERIALIZED VIEW", "ATTACH MATERIALIZED VIEW"),
    **_each(_HARMLESS, "ALTER TEMPORARY TABLE", "DROP TEMPORARY TABLE"),
    # These run a query inside ClickHouse, which must name the view.
    **_each(Rule(_READS), "CREATE DICTIONARY", "CREATE HANDLER", "ALTER HANDLER"),
    **_each(Rule(_READS), "CREATE MATERIALIZED VIEW POPULATE"),
    "CREATE MATERIALIZED VIEW REFRESH APPEND": Rule(_READS),
    "CREATE MATERIALIZED VIEW REFRESH": Rule(_READS, other=Reach.TABLE, instead=_APPEND),
    # Accounts and the server
    **_each(_HARMLESS, *(f"{v} {e}" for v in ("CREATE", "ALTER", "DROP") for e in _ENTITIES)),
    **_each(_HARMLESS, "DROP HANDLER", "DROP MASKING POLICY", "GRANT", "REVOKE", "MOVE"),
    **_each(
        Rule(Verdict.REFUSED, instead="It would mask only the hot rows. Mask them in a view"),
        *("CREATE MASKING POLICY", "ALTER MASKING POLICY", "ATTACH MASKING POLICY"),
    ),
    **_each(_HARMLESS, "SHOW", "DESCRIBE", "EXISTS", "CHECK", "KILL", "SYSTEM", "USE", "SET"),
    **_each(_HARMLESS, "TRANSACTION", "EXECUTE AS"),
}
