"""Plans are files under plans/, to be reviewed as a diff. UPDATE_PLANS=1 writes them anew.

Each query is also run, and must give the oracle's answer on the kind that its plan names.
"""

import asyncio
import os
import re
from pathlib import Path

import pytest

from hybridproxy.config.load import load
from hybridproxy.router.router import Router
from hybridproxy.tables.runtime.registry import Registry
from tests.answers.compare import same_answer
from tests.support.proxy import run

FILES = sorted(Path(__file__).with_name("plans").glob("*.txt"))


def read(path):
    """(title, query, plan) for each case."""
    blocks = re.split(r"^=== ", path.read_text(), flags=re.MULTILINE)[1:]
    cases = [re.fullmatch(r"(.*?)\n(.*?)(?:\n---\n(.*))?", b.strip(), re.DOTALL) for b in blocks]
    return [case.groups() for case in cases]


async def explain(config_path, queries):
    registry = Registry(config_path, load(config_path), publish=False)
    router = Router(registry)
    try:
        plans = []
        for sql in queries:
            await registry.refresh()
            plans.append(await router.explain(sql))
        return plans
    finally:
        await router.close()
        await registry.close()


def for_review(plan):
    lines = [line for line in plan.splitlines() if not line.startswith("Cache:")]
    text = re.sub(r"__[0-9a-f]{8}\b", "", "\n".join(lines))  # the generation
    return re.sub(r" (UNION ALL|FROM \()", r"\n  \1", text.replace("`", ""))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_plans_are_as_reviewed(hybrid, path):
    cases = read(path)
    plans = asyncio.run(explain(hybrid.config, [sql for _, sql, _ in cases]))
    text = "\n".join(
        f"=== {title}\n{sql}\n---\n{for_review(plan)}\n"
        for (title, sql, _), plan in zip(cases, plans, strict=True)
    )
    if os.environ.get("UPDATE_PLANS"):
        path.write_text(text)
    assert text == path.read_text()


@pytest.mark.parametrize(
    ("sql", "plan"),
    [pytest.param(sql, plan, id=title) for path in FILES for title, sql, plan in read(path)],
)
def test_planned_queries_give_the_oracles_answer(tiered, hybrid, sql, plan):
    reply = same_answer(tiered.oracle, hybrid, sql, ordered="ORDER BY" in sql)
    kind = "single" if "Tried first" in plan else plan.split()[1]
    assert reply.headers["x-hybrid-plan"] == kind


def test_the_explain_command(hybrid):
    sql = "SELECT count() FROM events WHERE event_date < '2025-03-01'"
    result = run("explain", sql, "--database", "db", "--config", hybrid.config)
    assert result.returncode == 0, result.stderr
    assert "Plan: single" in result.stdout
    assert "db.events hot: pruned" in result.stdout
    assert "`db`.`events__cold__" in result.stdout
