"""What a new user does with the page, in a real browser, beside a table that is really tiered."""

import contextlib
import copy
import re
import subprocess

import pytest
from ruamel.yaml import YAML

from hybridproxy.embedded.node import Endpoint, wait_until
from tests.mover.conftest import nodes, tiering
from tests.mover.test_local import COLUMNS, ENGINE, ROWS
from tests.mover.tiering import STEADY
from tests.support.demo import edit_watermark
from tests.support.programs import browser
from tests.support.proxy import COMMAND, proxy, run

__all__ = ["nodes", "tiering"]
pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def chromium():
    with browser() as launched:
        yield launched


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=90_000)
    return expect


def command(table, *words):
    """In a process of its own, since Playwright has this one's event loop."""
    done = run(*table.arguments(words))
    assert done.returncode == 0, done.stderr


@pytest.fixture
def table(tiering):
    table = tiering(cluster="", in_place=True, keys=STEADY).fill()
    command(table, "move", "hot_from", "2025-03-01")
    table.start = "2025-03-01"  # for the proxy's own file
    return table


@pytest.fixture
def hybrid(table):
    with proxy(table.config(), table.folder) as started:
        yield started


@pytest.fixture
def page(chromium, hybrid):
    context, errors = chromium.new_context(viewport={"width": 1200, "height": 600}), []
    page = context.new_page()
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.goto(hybrid.admin.url)
    yield page
    context.close()
    assert errors == []


def explain(page, sql):
    page.locator("#sql").fill(sql)
    page.get_by_role("button", name="Explain").click()
    return page.locator("#plan")


def paste(line):
    arguments = line.removeprefix("hybridproxy")
    subprocess.run(" ".join(COMMAND) + arguments, shell=True, check=True, capture_output=True)


@pytest.mark.parametrize("wait", ["", " WHERE NOT sleep(0.3)"], ids=["at once", "after the status"])
def test_a_query_that_fails_in_play_is_an_error_with_its_name(table, hybrid, page, expect, wait):
    play = page.context.new_page()
    play.goto(f"{hybrid.url}/play")
    play.locator("#query").fill(f"SELECT sum(toInt32(concat(note, 'x'))) FROM {table.name}{wait}")
    play.locator("#run").click()
    page.bring_to_front()
    row = page.locator("#recent summary").filter(has_text="toInt32")
    expect(row).to_contain_text("CANNOT_PARSE_TEXT")
    expect(row.locator(".tag.bad")).to_have_text("error")
    assert hybrid.metric("hybridproxy_query_errors_total") >= 1


def test_a_typo_gets_clickhouses_own_error(table, hybrid, page, expect):
    typo, unknown = f"SELECT count() FORM {table.name}", f"SELECT nope FROM {table.name}"
    position = re.search(r"failed at position \d+", table.nodes[0].request(typo).text)[0]
    expect(explain(page, typo)).to_contain_text(f"{position} ")
    expect(page.locator("#plan")).to_contain_text("SYNTAX_ERROR")
    expect(explain(page, unknown)).to_contain_text(f"In scope {unknown}. (UNKNOWN_IDENTIFIER)")

    assert f"{position} " in hybrid.request(typo).text
    assert "Unknown expression identifier `nope`" in hybrid.request(unknown).text
    names = page.locator("#recent summary .error")
    expect(names).to_have_text(["UNKNOWN_IDENTIFIER", "SYNTAX_ERROR"])
    assert not re.search("rewritten|__all", page.locator("#recent").text_content())


@pytest.mark.parametrize("way", ["selection", "keyboard"])
def test_a_problem_goes_once_its_copied_command_has_run(hybrid, page, expect, way):
    edit_watermark(hybrid, "2025-04-01")
    shown = page.locator("#problems code").first
    expect(shown).to_contain_text("hot_from 2025-04-01")
    text, clock = shown.text_content(), page.locator("#as-of")
    if way == "selection":
        shown.select_text()
        is_kept = "getSelection().toString().startsWith('hybridproxy move')"
    else:
        page.locator("#pause").focus()
        page.keyboard.press("Tab")
        is_kept = "document.activeElement.matches('button.copy:focus-visible')"
    expect(clock).not_to_have_text(clock.text_content())
    assert page.evaluate(is_kept)
    paste(text)
    expect(page.locator("#verdict")).to_have_text("Nothing is stuck")
    expect(page.locator("#verdict")).to_have_class("verdict good")


def test_the_header_tells_of_a_new_problem_while_it_has_the_focus(hybrid, page, expect):
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="All well")).to_be_focused()
    edit_watermark(hybrid, "2025-04-01")
    expect(page.get_by_role("link", name="1 to look at")).to_be_focused()


def test_the_search_box_appears_with_a_second_table(table, tiering, hybrid, page, expect):
    expect(page.get_by_label("Find a table")).to_be_hidden()
    other, file = tiering(cluster="", in_place=True), YAML().load(hybrid.config)
    file["tables"] |= copy.deepcopy(other.config()["tables"])
    YAML().dump(file, hybrid.config)
    expect(page.locator("#tables h2")).to_have_count(2)
    page.get_by_placeholder("Find one of 2 tables").fill(other.stem)
    expect(page.locator("#tables h2")).to_have_text([other.name])


def test_a_restore_is_one_conflict_whose_choices_count_both_ways(table, hybrid, page, expect):
    command(table, "trim")
    for month in (202501, 202502):
        table.sql(f"ALTER TABLE {table.hot} ATTACH PARTITION {month} FROM {table.plain}")
    table.flush_log()
    problem = page.locator("#problems li")
    expect(problem).to_contain_text(["Conflict in 2 partitions, from 202501 to 202502: 590 of"])
    expect(problem).to_have_count(1)
    expect(problem).to_contain_text("count twice. That discards 0 rows, and adds 590 to the lake.")
    expect(problem).to_contain_text("added to it. That discards 0 rows, and adds 0 to the lake.")
    both = problem.locator("code").filter(has_text="--keep both").text_content()
    assert "--partition 202501,202502 " in both
    paste(both)
    expect(page.locator("#verdict")).to_have_text("Nothing is stuck")
    assert hybrid.sql(f"SELECT count() FROM {table.name}") == "1200\n"


def test_the_box_says_what_would_become_of_a_delete(table, hybrid, page, expect):
    refused = f"DELETE FROM {table.name} WHERE id IN (SELECT id FROM merge(db, '^{table.stem}_l'))"
    expect(explain(page, refused)).to_contain_text(re.compile("^Refused|^Plan: refused"))
    expect(page.locator("#plan")).not_to_contain_text("passthrough")
    assert hybrid.request(refused).status == 501
    carried_out = explain(page, f"DELETE FROM {table.name} WHERE id = 7")
    expect(carried_out).to_contain_text("carried out on the cold rows")
    assert hybrid.sql(f"SELECT count() FROM {table.name}") == "1200\n"


def test_a_late_row_is_explained_and_counted(table, hybrid, page, expect):
    card = page.locator("#tables .table")
    expect(card.locator("header")).to_contain_text("1,200 rows")
    table.insert("('2025-01-05', 9000, 'late')")
    expect(card.locator(".late")).to_contain_text("1 late row reached the hot table below the")
    expect(card.locator("header")).to_contain_text("1,201 rows")
    assert hybrid.sql(f"SELECT count() FROM {table.name}") == "1201\n"


@pytest.mark.parametrize("width", [1200, 380])
def test_the_focus_never_hides_under_the_header(table, hybrid, page, expect, width):
    for _ in range(25):
        hybrid.sql(f"SELECT count() FROM {table.name}")
    page.set_viewport_size({"width": width, "height": 500})
    expect(page.locator("#recent summary")).to_have_count(25)
    page.locator("#recent summary").last.focus()
    top = "(selector) => document.querySelector(selector).getBoundingClientRect()"
    while not page.evaluate("document.activeElement.closest('body > header') !== null"):
        assert page.evaluate(top, ":focus")["top"] >= page.evaluate(top, "body > header")["bottom"]
        page.keyboard.press("Shift+Tab")


def test_the_box_says_that_the_proxy_has_stopped(hybrid, page, expect):
    hybrid.process.terminate()
    wait_until(lambda: not hybrid.admin.answers("/healthz"), "the proxy to stop")
    expect(explain(page, "SELECT 1")).to_have_text(re.compile("^The proxy does not answer"))


def test_rows_that_came_back_are_counted(table, page, expect):
    expect(page.locator("#tables footer")).to_contain_text("Moved 590 rows")
    command(table, "trim")
    command(table, "move", "hot_from", "2025-02-01")
    expect(page.locator("#tables footer")).to_contain_text("Brought 280 rows back")


def test_each_replica_has_a_line(table, chromium, expect):
    config, absent = table.config(), Endpoint().url
    config["upstream"]["replicas"] = [absent]
    with proxy(config, table.folder) as hybrid:
        page = chromium.new_page()
        page.goto(hybrid.admin.url)
        lines = page.locator("#replicas tbody tr")
        expect(lines.filter(has_text=table.nodes[0].url)).to_contain_text(
            re.compile(r"up\s+current")
        )
        expect(lines.filter(has_text=absent)).to_contain_text("down")


@contextlib.contextmanager
def card_of(table, chromium):
    with proxy(table.config(), table.folder) as hybrid, chromium.new_page() as page:
        page.goto(hybrid.admin.url)
        yield page.locator("#tables .table")


def test_local_columns_are_named_with_their_size(tiering, chromium, expect):
    keeps = {"local_columns": ["at", "service"]}
    table = tiering(columns=COLUMNS, engine=ENGINE, key="at", cluster="", table_keys=keeps)
    command(table.fill(ROWS), "move", "hot_from", "2025-03-15")
    with card_of(table, chromium) as card:
        said = r"Kept locally: [\d.]+ kB on each replica\. Local columns: at, service"
        expect(card.locator(".local")).to_contain_text(re.compile(said))


def test_the_lakes_lag_is_shown(tiering, chromium, expect):
    ahead = {"keep_hot": "40 days", "export_after": "1 hour"}
    table = tiering(cluster="", in_place=True, table_keys=ahead)
    with card_of(table.fill("SELECT today(), 1, 'new'"), chromium) as card:
        expect(card.locator("footer")).to_contain_text("Lake lags 0.0 h")


def test_a_statement_is_shown_until_it_has_ended(table, hybrid, page, expect):
    command(table, "trim")
    tag = page.locator("#tables").get_by_text("statement under way")
    hybrid.request(
        f"ALTER TABLE {table.name} UPDATE note = toString(intDiv(1, id - 7)) WHERE id < 99"
    )
    expect(tag).to_be_visible()
    expect(page.locator("#problems")).to_contain_text("Division by zero")
    command(table, "statements", "--give-up")
    expect(tag).to_be_hidden()
