"""What follows a failed attempt. No server is needed."""

import pytest

from hybridproxy.clickhouse.errors import Code
from hybridproxy.router.retry import MAX_PLANS, Failure, Situation, Step, decide
from hybridproxy.router.route import Attempt

READ = Situation("SELECT 1", [Attempt("pushdown", "rewritten"), Attempt("view")])
WRITE = "INSERT INTO t VALUES (1)"
LOST, UNCONFIRMED = Failure.CONNECTION_LOST, Failure.UNCONFIRMED


@pytest.mark.parametrize(
    ("failure", "changes", "step"),
    [
        (Code.UNKNOWN_TABLE, {}, Step.NEXT_ATTEMPT),
        (Code.UNKNOWN_TABLE, {"attempts": READ.attempts[1:]}, Step.GIVE_UP),
        (Code.UNKNOWN_TABLE, {"responded": True}, Step.GIVE_UP),
        (Code.UNKNOWN_TABLE, {"repeatable": False}, Step.GIVE_UP),
        (Code.MEMORY_LIMIT_EXCEEDED, {}, Step.GIVE_UP),
        (Code.AUTHENTICATION_FAILED, {}, Step.GIVE_UP),
        (Failure.TOO_FEW_ROWS, {}, Step.NEXT_ATTEMPT),
        (Code.READONLY, {"added_readonly": True}, Step.WITHOUT_READONLY),
        (Failure.UNREACHABLE, {}, Step.GIVE_UP),
        (Failure.UNREACHABLE, {"other_replica": True, "statement": WRITE}, Step.OTHER_REPLICA),
        (LOST, {}, Step.PLAN_ANEW),
        (LOST, {"other_replica": True}, Step.OTHER_REPLICA),
        (LOST, {"earlier": [LOST]}, Step.GIVE_UP),
        (LOST, {"in_session": True}, Step.GIVE_UP),
        (LOST, {"statement": WRITE}, Step.GIVE_UP),
        (LOST, {"statement": WRITE, "read_only": True}, Step.PLAN_ANEW),
        (LOST, {"statement": "WITH 1 AS x INSERT INTO t SELECT x"}, Step.GIVE_UP),
        (LOST, {"statement": "SELECT 1 PARALLEL WITH DROP TABLE t"}, Step.GIVE_UP),
        (LOST, {"statement": "/* INSERT */ SELECT 'INSERT'"}, Step.PLAN_ANEW),
        (UNCONFIRMED, {}, Step.PLAN_ANEW),
        (UNCONFIRMED, {"earlier": [UNCONFIRMED] * (MAX_PLANS - 1)}, Step.USE_VIEW),
    ],
)
def test_the_next_step(failure, changes, step):
    assert decide(failure, READ._replace(**changes)) is step
