"""Nobody sees more through the proxy than on the plain table, and most still get the fast rungs."""

import pytest

from tests.answers.compare import NAMES_AND_TYPES, difference, route, same_answer
from tests.support import stack
from tests.support.proxy import proxy
from tests.support.stack import account

ROLLUP = "SELECT device, count(), uniqExact(user_id) FROM db.events GROUP BY 1 ORDER BY 1"
SEGMENTS = [f"SELECT ON db.{name}" for name in ("events_hot*", "events_cold", "events__*")]


def filtered(name, condition):
    policy = f"<databases><db><events><filter>{condition}</filter></events></db></databases>"
    return account(name, "SELECT ON db.*", extra=policy)


USERS = (
    stack.USERS
    + account("columns", "SELECT(device, user_id, status) ON db.events", *SEGMENTS)
    + account("segments_only", *SEGMENTS)
    + filtered("by_name", "length(currentUser()) + 193 = status")
)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rights")
    with (
        stack.tiered(folder, 6000, users=USERS) as tiered,
        proxy(tiered.config(), folder) as hybrid,
    ):
        yield tiered.oracle, hybrid


@pytest.mark.parametrize(
    ("user", "sql", "plan"),
    [
        ("bi", ROLLUP, "pushdown"),
        ("tenant", ROLLUP, "pushdown"),
        ("tenant", "SELECT country FROM db.events PREWHERE status = 500 ORDER BY 1", "view"),
        (
            "tenant",
            "SELECT 'DE' AS country, count() FROM db.events WHERE event_date > '2025-08-01'",
            "single",
        ),
        ("by_name", ROLLUP, "view"),
        (
            "by_name",
            "SELECT count() FROM db.events WHERE url IN (SELECT url FROM db.events)",
            "view",
        ),
        ("columns", ROLLUP, "view"),
        ("columns", "SELECT count() FROM db.events PREWHERE status = 500", "view"),
    ],
)
def test_each_account_sees_its_own_rows(pair, user, sql, plan):
    assert route(same_answer(*pair, sql, user=user, password=user))[0] == plan


@pytest.mark.parametrize(
    ("user", "sql"),
    [
        ("columns", "SELECT max(revenue) FROM db.events"),
        ("segments_only", ROLLUP),
        ("outsider", "SELECT count() FROM db.events WHERE 0"),
        ("bi", "INSERT INTO db.events (url) VALUES ('x')"),
    ],
)
def test_what_the_plain_table_denies_is_denied(pair, user, sql):
    login = NAMES_AND_TYPES | {"user": user, "password": user}
    expected, actual = (endpoint.request(sql, login) for endpoint in pair)
    assert expected.status != 200
    assert difference(expected, actual) is None


def test_a_sessions_database_settings_and_temporary_tables_count(pair):
    def run(endpoint):
        def sql(text):
            return endpoint.sql(text, session_id="mine")

        sql("USE db")
        before = sql("SELECT count(DISTINCT session_id) FROM events")
        sql("SET count_distinct_implementation = 'uniqHLL12'")
        approximate = sql("SELECT count(DISTINCT session_id) FROM events")
        sql("CREATE TEMPORARY TABLE events (x UInt8)")
        sql("INSERT INTO events VALUES (1)")
        shadowed = sql("SELECT count() FROM events")
        sql("DROP TABLE events")
        return before, approximate, shadowed, sql("SELECT count() FROM events")

    expected, actual = map(run, pair)
    assert actual == expected
    assert len(set(expected)) == 4
