"""However a statement is sent, it is planned, and the answer is the plain table's."""

import base64
import gzip

import pytest

from hybridproxy.embedded.node import EmbeddedNode, running, wait_until
from tests.server import tables, wire
from tests.server.wire import FORM, blocks, form
from tests.support.proxy import proxy
from tests.support.stack import account

ROLLUP = b"SELECT device, count(), uniq(user_id), max(user_id) FROM db.events GROUP BY 1 ORDER BY 1"
BASIC = "Basic " + base64.b64encode(b"bi:bi").decode()


def where(condition):
    return ROLLUP.replace(b"GROUP", b"WHERE %b GROUP" % condition)


WAYS = {
    "body": (ROLLUP, {}, {}),
    "get": (None, {"query": ROLLUP}, {}),
    "get_as_read_only_account": (None, {"query": ROLLUP, "user": "bi", "password": "bi"}, {}),
    "get_that_is_long": (None, {"query": where(b"url != '%b'" % (b"x" * 50_000))}, {}),
    "post_with_url_only": (b"", {"query": ROLLUP}, {}),
    "url_then_body": (ROLLUP[15:], {"query": ROLLUP[:14]}, {}),
    "url_then_gzip": (
        gzip.compress(ROLLUP[15:]),
        {"query": ROLLUP[:14]},
        {"Content-Encoding": "gzip"},
    ),
    "gzip_in_two_members": (
        gzip.compress(ROLLUP[:60]) + gzip.compress(ROLLUP[60:]),
        {},
        {"Content-Encoding": "gzip"},
    ),
    **{
        name: (compress(ROLLUP), {}, {"Content-Encoding": name})
        for name, compress in wire.COMPRESSORS.items()
    },
    **{
        f"{codec}_blocks": (blocks(ROLLUP, codec, size=50), {"decompress": "1"}, {})
        for codec in ("none", "lz4", "zstd")
    },
    "blocks_in_gzip": (
        gzip.compress(blocks(ROLLUP)),
        {"decompress": "1"},
        {"Content-Encoding": "gzip"},
    ),
    "form_field": (form(query=ROLLUP), {}, FORM),
    "url_then_form_field": (form(query=ROLLUP[9:]), {"query": ROLLUP[:9]}, FORM),
    "form_in_gzip": (gzip.compress(form(query=ROLLUP)), {}, {**FORM, "Content-Encoding": "gzip"}),
    "form_parameter": (form(query=where(b"country = {c:String}"), param_c=b"DE"), {}, FORM),
    "table_name_as_parameter": (
        ROLLUP.replace(b"events", b"{t:Identifier}"),
        {"param_t": "events"},
        {},
    ),
    "external_table": (
        form(file_wanted=b"DE\nFR\n"),
        {"query": where(b"country IN wanted"), "wanted_structure": "code String"},
        FORM,
    ),
    "external_table_described_in_form": (
        form(query=where(b"country IN wanted"), wanted_structure=b"code String", file_wanted=b"DE"),
        {},
        FORM,
    ),
    "database_header": (ROLLUP.replace(b"db.", b""), {}, {"X-ClickHouse-Database": "db"}),
    "format_header": (ROLLUP, {}, {"X-ClickHouse-Format": "CSVWithNames"}),
    "basic_auth": (ROLLUP, {}, {"Authorization": BASIC}),
    "header_auth": (ROLLUP, {}, {"X-ClickHouse-User": "bi", "X-ClickHouse-Key": "bi"}),
    "url_auth": (ROLLUP, {"user": "bi", "password": "bi"}, {}),
    "not_utf8": (where(b"url != '\xff\xfe'"), {}, {}),
    "compressed_answer": (ROLLUP, {"compress": "1"}, {}),
    "gzipped_answer": (ROLLUP, {"enable_http_compression": "1"}, {"Accept-Encoding": "gzip"}),
    "native_for_a_driver": (ROLLUP + b" FORMAT Native", {"client_protocol_version": "54405"}, {}),
    "closing_session": (ROLLUP, {"session_id": "once", "close_session": "1"}, {}),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_ask(tiered, hybrid, way):
    expected = tiered.oracle.request(*WAYS[way])
    assert expected.status == 200, expected.text
    unpack = gzip.decompress if way == "gzipped_answer" else bytes
    for _ in range(3):  # later rounds may be answered from the cache, by external tables
        actual = hybrid.request(*WAYS[way])
        assert (actual.status, unpack(actual.body)) == (200, unpack(expected.body))
        assert actual.headers["x-hybrid-plan"] != "passthrough"
        if way != "table_name_as_parameter":
            assert actual.headers["x-hybrid-plan"] == "pushdown"
            assert actual.headers["x-hybrid-segments"] == "hot,cold"
        for name in ("content-type", "content-encoding", "x-clickhouse-format"):
            assert actual.headers.get(name) == expected.headers.get(name)


@pytest.mark.parametrize("name", ["RowBinaryWithNamesAndTypes", "JSONEachRow", "CSV", "Arrow"])
def test_formats_are_byte_identical(tiered, hybrid, name):
    query = ROLLUP + b" FORMAT " + name.encode()
    assert hybrid.request(query).body == tiered.oracle.request(query).body != b""


def test_other_statements_pass_through(tiered, hybrid):
    statement = "SELECT   1 /* as it came */"
    answer = hybrid.request(statement, {"query_id": "untouched"})
    assert (answer.text, answer.headers["x-hybrid-plan"]) == ("1\n", "passthrough")
    assert wire.logged(tiered.initiator, "query", "untouched") == statement + "\n"


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE db.events_hot_local ON CLUSTER main DROP PARTITION 199901",
        "CREATE TABLE db.all ON CLUSTER main ENGINE = Memory AS SELECT count() FROM db.events",
    ],
)
def test_on_cluster_statements_pass_through_untouched(tiered, hybrid, statement):
    """These nodes have no Keeper, so ClickHouse gets as far as saying so."""
    query_id = f"on-cluster-{statement.split()[0]}"
    answer = hybrid.request(statement, {"query_id": query_id})
    assert wire.code(answer) == wire.code(tiered.initiator.request(statement)) != 0
    assert wire.logged(tiered.initiator, "query", query_id) == statement + "\n"


def test_a_get_stays_read_only_when_it_is_rewritten(tiered, hybrid):
    for padding in ("", " " * 10_000):
        copy = f"CREATE TABLE db.by_get ENGINE = Memory AS {padding}SELECT count() FROM db.events"
        assert wire.code(hybrid.request(None, {"query": copy})) == 164
    mode = {"query": "SELECT count(), getSetting('readonly') FROM db.events"}
    for _ in range(3):
        assert hybrid.request(None, mode).text == tiered.oracle.request(None, mode).text


def test_an_external_table_may_shadow_the_hybrid_name(tiered, hybrid):
    params = {
        "query": "SELECT count() FROM events",
        "events_structure": "x UInt8",
        "database": "db",
    }
    assert hybrid.request(form(file_events=b"1\n2\n"), params, FORM).text == "2\n"


def test_a_form_over_the_limit_is_answered_by_the_view(tiered, hybrid):
    body = form(file_wanted=b"DE\n" * 3_000_000)
    params = {"query": where(b"country IN (SELECT DISTINCT code FROM wanted)")}
    params |= {"wanted_structure": "code String", "distributed_product_mode": "global"}
    params["query"] = params["query"].replace(b" IN ", b" GLOBAL IN ")
    answer = hybrid.request(body, params, FORM)
    assert answer.text == tiered.oracle.request(body, params, FORM).text
    assert answer.headers["x-hybrid-plan"] == "view"


@pytest.mark.parametrize("modifier", ["FINAL", "AS e SAMPLE 0.1"])
def test_an_unplanned_request_does_not_lose_final_or_sample(hybrid, modifier):
    answer = hybrid.request(f"SELECT count() FROM db.events {modifier}", path="/query/")
    assert (answer.status, answer.headers["x-clickhouse-exception-code"]) == (501, "48")


@pytest.mark.parametrize(
    "request_",
    [
        (ROLLUP, {"user": "bi", "password": "wrong"}),
        (ROLLUP, {"user": "outsider", "password": "outsider"}),
        (ROLLUP, {"no_such_setting": "1"}),
        (ROLLUP, {}, {"Content-Encoding": "gzip"}),
        (ROLLUP, {}, {"Content-Encoding": "unheard-of"}),
        (blocks(ROLLUP, "none").replace(b"device", b"status"), {"decompress": "1"}),
        (form(query=ROLLUP)[:-8], {}, FORM),
        (
            gzip.compress(where(b"url = '%b'" % (b"x" * 50_000_000)), 1),
            {},
            {"Content-Encoding": "gzip"},
        ),
    ],
    ids=["password", "grant", "setting", "not_gzip", "encoding", "checksum", "cut_form", "bomb"],
)
def test_refusals_are_clickhouses_own(tiered, hybrid, request_):
    expected, actual = tiered.oracle.request(*request_), hybrid.request(*request_)
    assert (actual.status, wire.code(actual)) == (expected.status, wire.code(expected))
    assert wire.code(actual) and b"hybridproxy" not in actual.body


def test_session_state_is_respected(tiered, hybrid):
    def run(endpoint):
        session = {"session_id": "shadow"}
        endpoint.sql("USE db", **session)
        before = endpoint.sql("SELECT count() FROM events", **session)
        endpoint.sql("CREATE TEMPORARY TABLE events AS SELECT 1 AS x", **session)
        return before, endpoint.sql("SELECT count() FROM events", **session)

    assert run(hybrid) == run(tiered.oracle)


def test_no_row_escapes_a_policy_that_came_after_planning(tmp_path):
    """The statement runs while the policies are checked, and its result waits for that."""
    node = EmbeddedNode(folder=tmp_path / "node", users=account("reader", "SELECT ON db.*"))
    reader, rows = {"user": "reader", "password": "reader"}, "SELECT max(n) FROM db.numbers"
    with running([node]):
        tables.fill(node)
        with proxy(tables.config(node), tmp_path) as hybrid:
            assert [hybrid.sql(rows, **reader) for _ in range(2)] == ["999\n"] * 2
            policy = "<databases><db><numbers><filter>n = 7</filter></numbers></db></databases>"
            node.users = account("reader", "SELECT ON db.*", extra=policy)
            node.write_users()
            node.stop()
            node.start()
            # Until then the view answers, and the plan that predates the policy is not tried.
            wait_until(lambda: hybrid.admin.answers("/readyz"), "the proxy to see ClickHouse again")
            assert hybrid.sql(rows, **reader) == "7\n"
