"""The status page, as text and in a real browser."""

import copy
import html
import re
from urllib.parse import urlencode

import pytest

from hybridproxy.embedded.node import wait_until
from hybridproxy.observability.metrics.recent import RecentQueries
from hybridproxy.observability.telemetry import QueryRecord
from tests.support.demo import edit_watermark
from tests.support.programs import browser
from tests.support.proxy import proxy

MARKUP = "</pre></textarea><img src=x onerror=alert(1)>"


def explain(hybrid, sql):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    page = hybrid.admin.request(urlencode({"sql": sql}), headers=form).text
    assert "<img" not in page
    return html.unescape(re.search(r'<pre id="plan".*?>(.*?)</pre>', page, re.DOTALL)[1])


def test_other_peoples_queries_are_masked_and_stay_text(watched):
    statement = (
        f"SELECT count() AS `{MARKUP}`, 1 AS `caf\udce9` FROM {watched.table} /* my-note */"
        " WHERE url = 'my-url' AND user_id != 424242"
    )
    watched.request(statement.encode(errors="surrogateescape"), {"query_id": MARKUP})
    watched.sql(f"SELECT count() FROM {watched.table} WHERE url = '{'my-long ' * 20000}'")
    wait_until(lambda: watched.metric("hybridproxy_queries_total") == 2, "both")
    page = watched.admin.request().text
    assert "WHERE url = ? AND user_id != ?" in page
    assert html.escape(MARKUP) in page
    for hidden in ("my-note", "my-url", "424242", "my-long", "<img"):
        assert hidden not in page


def test_it_names_both_ports(hybrid):
    page = hybrid.admin.request().text
    assert f"HTTP <code>127.0.0.1:{hybrid.port}</code>" in page
    assert f"Native <code>127.0.0.1:{hybrid.tcp_port}</code>" in page


def test_the_box_explains_and_runs_nothing(tiered, watched):
    plan = explain(watched, f"SELECT count() FROM {watched.table} WHERE event_date < '2025-02-01'")
    assert "single" in plan and "pruned" in plan
    assert "SYNTAX_ERROR" in explain(watched, f"SELECT {MARKUP} FROM {watched.table}")
    assert "UNKNOWN_IDENTIFIER" in explain(watched, f"SELECT nothing FROM {watched.table}")
    explain(watched, f"CREATE TABLE db.never ENGINE = Memory AS SELECT url FROM {watched.table}")
    assert tiered.initiator.sql("EXISTS db.never") == "0\n"
    assert watched.admin.request("SELECT 1").status == 400
    assert watched.admin.request(b"x" * 2**21, headers={"Content-Type": ""}).status in (400, 413)


def test_a_slow_query_outlasts_many_quick_ones_for_an_hour():
    recent = RecentQueries()
    recent.add(QueryRecord(0, 9.0, "slow", "me", 200, "view"))
    for second in range(10, 3000):
        recent.add(QueryRecord(second, 0.01, "quick", "me", 200, "single"))
    assert [seen.query.query_id for seen in recent.slowest(3000)] == ["slow", *["quick"] * 4]
    assert [seen.query.query_id for seen in recent.slowest(3700)] == ["quick"] * 5
    assert [seen.query.started for seen in recent.latest] == list(range(2999, 2974, -1))


@pytest.mark.heavy
def test_in_a_browser(watched_alone):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    with browser() as chromium:
        page, errors, asked = chromium.new_page(), [], set()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: asked.add(request.url.partition("?")[0]))
        page.goto(watched_alone.admin.url)
        expect(page.locator("#overview")).to_contain_text("Nothing is stuck")

        # The segments meet at the watermark, and each stores a month beyond it.
        def edges(selector):
            boxes = [each.bounding_box() for each in page.locator(f".bars {selector}").all()]
            return [(box["x"], box["x"] + box["width"]) for box in boxes]

        page.get_by_role("button", name="Pause").click()
        (hot, cold), (hot_stored, cold_stored) = edges(".served"), edges(".stored")
        watermark, month = edges(".published")[0][0], (hot[1] - cold[0]) / 12
        assert [hot[0], cold[1]] == pytest.approx([watermark] * 2, abs=5)
        beyond = [hot_stored[0], cold_stored[1]]
        assert beyond == pytest.approx([watermark - month, watermark + month], abs=8)
        page.get_by_role("button", name="Resume").click()

        query = f"SELECT country, count() FROM {watched_alone.table} GROUP BY country"
        page.keyboard.press("/")
        page.keyboard.type(query)
        page.keyboard.press("Control+Enter")
        expect(page.locator("#plan")).to_contain_text("pushdown")

        # It follows events by itself, and leaves what was typed alone.
        watched_alone.sql(query, query_id="from-the-test")
        edit_watermark(watched_alone, "2025-10-01")
        expect(page.locator("#overview")).to_contain_text("cannot move to 2025-10-01")
        expect(page.locator("text.wished")).to_have_text("held 2025-10-01")
        expect(page.locator("#sql")).to_have_value(query)
        expect(page.locator("#slowest summary")).to_have_count(1)
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#slowest").get_by_text("from-the-test")).to_be_visible()

        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert (errors, asked) == ([], {f"{watched_alone.admin.url}/"})

        watched_alone.process.terminate()
        expect(page.get_by_role("alert")).to_contain_text("does not answer")


@pytest.mark.heavy
def test_many_tables_at_a_phones_width(tiered):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    config, names = tiered.config(managed=True), [f"db.page{number:02}" for number in range(12)]
    config["tables"] = {name: copy.deepcopy(config["tables"]["db.events"]) for name in names}
    with proxy(config, tiered.folder) as hybrid, browser() as chromium:
        context = chromium.new_context(viewport={"width": 380, "height": 800})
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = context.new_page()
        page.goto(hybrid.admin.url)
        head, _, tail = hybrid.config.read_text().rpartition("2025-07-01")
        hybrid.config.write_text(f"{head}2025-10-01{tail}")
        expect(page.locator("#tables h2").first).to_contain_text(names[-1])
        page.locator("#problems li").filter(has_text="Held").get_by_role("button").first.click()
        copied = page.evaluate("navigator.clipboard.readText()")
        assert copied.startswith(f"hybridproxy move {names[-1]} hot_from 2025-10-01")
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        page.get_by_label("Find a table").fill("page03")
        expect(page.locator("#tables h2")).to_have_text([re.compile("db.page03")])
