"""Row policies and grants for cold rows.

The embedded server takes its accounts from users.xml and stores no policy. So the statements that
create ours are tested as text, and what they ask is run as a filter of users.xml.
"""

import itertools

import pytest

from hybridproxy.embedded.node import running, shards
from hybridproxy.model import Column, TableName
from hybridproxy.tables.access import RIGHTS_CHANGED, Policy
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.fence import own_policies
from hybridproxy.tables.fence.accounts import Accounts, Grant, Grantee, RoleGrant
from hybridproxy.tables.fence.fence import Fence, asking
from hybridproxy.tables.fence.preflight import lacking_for_readers
from hybridproxy.tables.fence.rules import GrantsQuery, Rules, SignedGrant, SignedPolicy, SignedRole
from tests.mover.tiering import KEEPER, Tiering
from tests.support import releases
from tests.support.proxy import proxy, run
from tests.support.stack import account
from tests.tables.published import published

HOT, COLD = TableName("db", "t"), TableName("db", "t__cold")
ANN, ROLE, OUTER = Grantee("ann"), Grantee("role", True), Grantee("outer", True)
NESTED = [RoleGrant(ANN, "outer"), RoleGrant(OUTER, "role")]
COLUMNS = ["day", "tenant", "email"]


def definition(local=None, **keys):
    segment = {"origin": "", "label": "", "view": COLD}
    lake = {"catalog": "lake", "table": "db.t"}
    segments = (
        SegmentDefinition(name="hot", where="day >= 1", table=HOT, local=local, **segment),
        SegmentDefinition(name="cold", where="day < 1", table=COLD, iceberg=lake, **segment),
    )
    columns = tuple(Column(name, "String") for name in COLUMNS)
    return Definition(name=HOT, segments=segments, columns=columns, **keys)


def policy(condition, *to, table="t", restrictive=False):
    return Policy("db", table, condition, restrictive, False, list(to), [])


def fence(policies=(), grants=(), creates=True, **keys):
    table = definition(**keys)
    rules = Rules(
        "proxy",
        table.hot_tables,
        GrantsQuery(HOT, [COLD]),
        [SignedPolicy(each, 1, hash(tuple(each.to)) % 99) for each in policies],
        [SignedGrant(each, 1, each.is_revoke) for each in grants],
        [SignedRole(each, 1) for each in NESTED],
    )
    return Fence(table, rules, creates)


@pytest.mark.parametrize(
    ("grants", "readable"),
    [
        ([Grant(ROLE, "db")], COLUMNS),
        ([Grant(ANN, "d", is_wildcard=True)], COLUMNS),
        ([Grant(ANN, "d"), Grant(ANN, "db", "t__", is_wildcard=True)], []),
        ([Grant(ANN, "db", "t", "email", is_revoke=True), Grant(ANN)], ["day", "tenant"]),
        ([Grant(ANN), Grant(ANN, "db", is_revoke=True), Grant(ANN, "db", "t", "day")], ["day"]),
        ([Grant(ANN), Grant(ANN, "db", "t", is_revoke=True), Grant(ROLE, "db", "t")], COLUMNS),
    ],
)
def test_the_narrowest_grant_decides_and_roles_add_up(grants, readable):
    assert Accounts(grants, NESTED).readable(ANN, HOT, COLUMNS) == set(readable)


def test_readers_of_the_table_alone_are_named_with_their_grants():
    grants = [
        Grant(ROLE, "db", "t"),
        Grant(Grantee("a b"), "db", "t", "email"),
        Grant(Grantee("whole"), "db"),
        Grant(Grantee("stranger"), "other"),
    ]
    objects = "GRANT SELECT ON db.t__all, SELECT ON db.t__cold* TO"
    assert lacking_for_readers(definition(), Accounts(grants, NESTED)) == [
        "GRANT SELECT(day) ON db.t TO `a b`",
        f"{objects} `a b`",
        f"{objects} role",
    ]


def test_an_account_without_the_table_fences_it_only_if_the_guard_cannot_keep_it_out():
    grants = [Grant(ROLE, "db"), Grant(ROLE, "db", "t", is_revoke=True)]
    assert not fence().is_needed
    assert not fence(grants=grants).is_needed
    assert "currentUser() IN ('ann')" in fence(grants=grants).guard_view()
    assert fence(grants=grants, creates=False).is_needed


def test_policies_are_copied_as_they_are():
    policies = [policy("tenant = '1'", "role"), policy("day > 0", "x`y", restrictive=True)]
    fenced = fence([*policies, policy("0", "ann", table="unrelated")])
    assert "currentUser" not in fenced.of_lake_views([COLD]).condition
    wanted = own_policies.on(HOT, COLD, (row.policy for row in fenced.copied))
    assert [each.partition("` ON ")[2] for each in own_policies.creations(wanted, {})] == [
        "`db`.`t__cold` USING (tenant = '1'\n) AS PERMISSIVE TO `role`",
        "`db`.`t__cold` USING (day > 0\n) AS RESTRICTIVE TO `x\\`y`",
    ]
    assert own_policies.creations(wanted, wanted) == []
    # As after an account was dropped and made again.
    emptied = {key: each._replace(to=[]) for key, each in wanted.items()}
    assert len(own_policies.creations(wanted, emptied)) == 2


def test_the_holders_of_a_role_are_refused_where_its_policy_cannot_be_copied():
    condition = fence([policy("tenant = '1'", "role")], creates=False).of_lake_views([]).condition
    assert "throwIf((currentUser() IN ('ann'))" in condition
    assert "GRANT CREATE ROW POLICY, DROP ROW POLICY ON db.* TO proxy" in condition


def test_the_policies_of_a_distributed_table_do_not_widen_those_of_its_local_table():
    inner, local = policy("tenant = '1'", "bob", table="local"), TableName("db", "local")
    fenced = fence([policy("tenant = '2'", "bob"), inner], local=local)
    assert [row.policy for row in fenced.copied] == [inner]
    assert "tenant = '2'" in fenced.of_lake_views([COLD]).condition


def test_the_hybrid_view_gets_copies_only_where_it_would_filter_otherwise():
    own, of_database = policy("tenant = '1'", "ann"), policy("tenant = '2'", "ann", table="")
    assert not fence([own]).copies_to_hybrid_view
    assert fence([own], definer=True).copies_to_hybrid_view
    assert fence([own, of_database]).copies_to_hybrid_view


def filtered(name, table, condition):
    rule = f"<databases><db><{table}><filter>{condition}</filter></{table}></db></databases>"
    return account(name, "SELECT ON db.*", extra=rule)


def revoked(name, what):
    revoke = f"<query>REVOKE {what}</query></grants>"
    return account(name, "SELECT ON db.*").replace("</grants>", revoke)


def login(name):
    return {"user": name, "password": name}


def restart(node, users):
    node.stop()
    node.users = KEEPER + users
    node.start()


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """db.t_local is tiered in place, and was open when it was last published."""
    [node] = shards(tmp_path_factory.mktemp("fence"), 1, users=KEEPER)
    with running([node]):
        node.sql("CREATE DATABASE db")
        columns = "day Date, id UInt64, note String, size UInt64 ALIAS length(note)"
        table = Tiering([node], "t", columns, cluster="", in_place=True).create().fill()
        table.move("2025-03-01")
        yield table


def test_the_guard_fails_once_rights_have_changed_while_no_proxy_ran(table):
    [node], definition = table.nodes, published(table)
    guard, reader = definition.guard, definition.segments[1].reader.name
    guarded, count = filtered("guarded", reader, asking(guard)), f"SELECT count() FROM db.{reader}"
    restart(node, guarded + account("new", "SELECT ON db.*", "SELECT ON db.t_local"))
    assert node.sql(count, **login("guarded")) == node.sql(count)
    for change in (
        filtered("ann", "t_local", "id % 2"),
        revoked("ann", "SELECT(note) ON db.t_local"),
    ):
        restart(node, guarded + change)
        assert RIGHTS_CHANGED in node.request(count, login("guarded")).text
        assert (
            RIGHTS_CHANGED in node.request("SELECT max(id) FROM db.t_local__all", login("ann")).text
        )


def test_each_account_gets_what_the_plain_table_gives_it(table):
    [node], plain = table.nodes, table.plain.partition(".")[2]
    odd = f"<{plain}><filter>id % 2</filter></{plain}></db>"
    on_both = "SELECT(note) ON db.t_local, SELECT(note) ON db." + plain
    restart(
        node,
        filtered("odd", "t_local", "id % 2").replace("</db>", odd)
        + revoked("masked", on_both)
        + revoked("banned", f"SELECT ON db.t_local, SELECT ON db.{plain}"),
    )
    queries = [
        "SELECT count(), sum(id), sum(size) FROM {}",
        "SELECT max(note) FROM {} WHERE day < '2025-02-01'",
    ]
    with proxy(table.config(), table.folder) as hybrid:
        for name, query in itertools.product(["odd", "masked", "banned"], queries):
            expected = node.request(query.format(table.plain), login(name))
            reply = hybrid.request(query.format("db.t_local"), login(name))
            assert reply.text == expected.text or 200 not in (reply.status, expected.status)
    leaks = {"odd": "countIf(id % 2 = 0)", "masked": "countIf(note != '')", "banned": "count()"}
    objects = table.sql("SHOW TABLES FROM db LIKE 't_local__%'").split()
    assert len(objects) > 2
    for name, each in itertools.product(leaks, objects):
        reply = node.request(f"SELECT {leaks[name]} FROM db.{each}", login(name))
        assert reply.status != 200 or reply.text == "0\n" or "__access__" in each, (name, each)


@pytest.mark.slow
def test_a_move_prints_the_grant_that_a_reader_of_the_table_alone_needs(table):
    [node] = table.nodes
    restart(node, account("app", "SELECT ON db.t_local"))
    said = table.move("2025-04-01", fails=True)
    grant = said.partition("GRANT ")[2].partition(" TO app;")[0]
    restart(node, account("app", "SELECT ON db.t_local", grant))
    table.move("2025-04-01")
    query = "SELECT count(), sum(id) FROM {}"
    assert node.sql(query.format("db.t_local__all"), **login("app")) == node.sql(
        query.format(table.plain)
    )


def test_the_cache_table_of_earlier_releases_is_dropped_with_its_database(table):
    [node], mark = table.nodes, "COMMENT 'hybridproxy cache'"
    node.sql(f"CREATE DATABASE hybridproxy {mark}")
    node.sql(f"CREATE TABLE hybridproxy.partials_v1 (key String) ORDER BY key {mark}")
    with proxy(table.config() | {"cache": {"shared_size": "1GB"}}, table.folder) as hybrid:
        assert "cache.shared_size no longer has an effect" in hybrid.log.read_text()
    assert node.sql("EXISTS DATABASE hybridproxy") == "0\n"


def test_a_view_that_would_skip_a_policy_does_not_answer_for_a_table_in_place(table):
    [node] = table.nodes
    for name in ("new", "old"):
        node.sql(f"CREATE TABLE db.{name} ORDER BY n AS SELECT number AS n FROM numbers(100)")
    segments = [
        {"name": "new", "source": "db.new", "where": "n >= 50"},
        {"name": "old", "source": "db.old", "where": "n < 50"},
    ]
    restart(node, filtered("odd", "new", "n % 2") + filtered("few", "new", "n IN (SELECT 70)"))
    query = "SELECT count() FROM db.new"
    with proxy(table.config() | {"tables": {"db.new": {"segments": segments}}}, table.folder) as on:
        assert on.sql(query, **login("odd")) == "50\n"
        assert "ACCESS_DENIED" in on.request(query, login("few")).text


@pytest.mark.slow
def test_a_policy_on_a_releases_typed_view_is_not_lost_to_the_first_generation(table):
    [node], release = table.nodes, {"PYTHONPATH": str(releases.install("c01df16"))}
    restart(node, "")
    former = Tiering([node], "former", cluster="").create().fill()
    words = former.arguments(["move", "hot_from", "2025-03-01"])
    assert run(*words, env=release).returncode == 0
    restart(node, filtered("odd", "former__cold", "id % 2"))
    assert "is on former__cold" in former.run("maintain", fails=True)
    cold = "SELECT count() FROM db.former WHERE day < '2025-03-01'"
    assert node.sql(cold, **login("odd")) == "295\n"
    restart(node, "")
    former.run("maintain")
    former.assert_right()
