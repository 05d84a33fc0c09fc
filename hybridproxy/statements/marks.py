"""How a change to a hot table shows that its effect on the cold rows has been seen to."""

# Always true. It ends a mutation's WHERE, and system.mutations keeps it as it stands here.
ACCOUNTED = "notEmpty('accounted for by hybridproxy')"
# The `log_comment` of a partition statement that a mover sends.
OWN_STATEMENT = "hybridproxy mover"


def recorded(statement_id: str) -> str:
    """In place of ACCOUNTED, for a statement that reaches cold rows.

    It counts only while the ledger has that record. So one that arrives after its record was
    given up is followed like any other.
    """
    return f"notEmpty('hybridproxy statement {statement_id}')"
