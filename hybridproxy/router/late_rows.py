"""Which form of a table to plan on: the simplest that its late rows allowed at the last look.

That is a guess. A premise of the route checks it beside each statement that reads cold rows.
"""

from __future__ import annotations

from hybridproxy.clickhouse.question import Question
from hybridproxy.model import Form, HybridTable, TableName
from hybridproxy.readings import Expiring, from_now
from hybridproxy.router.side_checks import Answers, SideChecks

_RULED_OUT_SECONDS = 1


def question_of(form: Form) -> Question:
    """It gives no string if the form is right."""
    return Question("''", f"FROM ({form.unless}) LIMIT 1")


def _key(form: Form) -> tuple[TableName, int]:
    """The same for the like form of a later definition."""
    return form.table.name, len(form.table.simpler)


class LateRowForms:
    """Of one replica."""

    def __init__(self, checks: SideChecks) -> None:
        self._checks = checks
        self._ruled_out: dict[tuple[TableName, int], Expiring[str]] = {}  # at which revision

    async def simplest(self, table: HybridTable) -> HybridTable:
        for form in table.simpler:
            found = self._ruled_out.get(_key(form))
            if not found:
                return form.table
            # Only the late view is so slow that it pays to keep asking whether it is needed.
            is_due = form is table.simpler[-1] and not found.is_fresh
            if is_due or found.value != form.table.revision:
                answers = await self._checks.ask([question_of(form)]) if form.unless else {}
                if self.holds(form, answers):
                    return form.table
        return table

    def holds(self, form: Form, answers: Answers) -> bool:
        """Whether the answers bear the form out. The next choice goes by that."""
        if not form.unless or answers.get(question_of(form)) == []:
            self._ruled_out.pop(_key(form), None)
            return True
        self._ruled_out[_key(form)] = Expiring(form.table.revision, from_now(_RULED_OUT_SECONDS))
        return False
