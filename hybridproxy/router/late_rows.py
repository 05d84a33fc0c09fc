"""Which form of a table to plan on: the simplest that its late rows allowed at the last look.

That is a guess. A premise of the route checks it beside each statement that reads cold rows.
"""

from __future__ import annotations

from collections.abc import Iterable

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.question import Question
from hybridproxy.model import Form, HybridTable, TableName
from hybridproxy.readings import Expiring, from_now
from hybridproxy.router.late_keys import KnownKeys
from hybridproxy.router.side_checks import Answers, SideChecks
from hybridproxy.tables.forms import KeyedForm

_RULED_OUT_SECONDS = 1


def question_of(form: Form) -> Question:
    """What to ask beside a statement that was planned on the form."""
    if form.parts:
        return Question("_hp_part", f"FROM ({form.parts})")
    return _objection(form)


def _objection(form: Form) -> Question:
    """It gives no string if the form is right."""
    return Question("''", f"FROM ({form.unless}) LIMIT 1")


def _key(form: Form) -> tuple[TableName, int]:
    """The same for the like form of a later definition."""
    return form.table.name, len(form.table.simpler)


class LateRowForms:
    """Of one replica."""

    def __init__(self, server: ClickHouse, checks: SideChecks) -> None:
        self._server, self._checks = server, checks
        self._keys: dict[TableName, KnownKeys] = {}
        self._ruled_out: dict[tuple[TableName, int], Expiring[str]] = {}  # at which revision
        # `unless`, and the parts for which it gave no row.
        self._checked: dict[tuple[TableName, int], tuple[str, list[str]]] = {}

    async def simplest(self, table: HybridTable) -> Form | None:
        """None if only the late view will do."""
        for form in table.simpler:
            if isinstance(form, KeyedForm):
                return self._keys_of(form).form
            found = self._ruled_out.get(_key(form))
            if not found:
                return form
            # Only the late view is so slow that it pays to keep asking whether it is needed.
            is_due = form is table.simpler[-1] and not found.is_fresh
            if is_due or found.value != form.table.revision:
                answers = await self._checks.ask([question_of(form)]) if form.unless else {}
                if await self.holds(form, answers):
                    return form
        return None

    async def renew(self, tables: Iterable[HybridTable]) -> set[TableName]:
        """Find the late keys of those of the tables for which that is due, and give their names.

        Their next form needs no check. Under a stream of late rows, none would ever pass one.
        """
        renewed = set()
        for table in tables:
            known = self._keys.get(table.name)
            blank = table.simpler[-1] if table.simpler else None
            if known and blank and known.is_of(blank) and known.is_due:
                await known.renew()
                renewed.add(table.name)
        return renewed

    def _keys_of(self, blank: KeyedForm) -> KnownKeys:
        known = self._keys.get(blank.table.name)
        if not known or not known.is_of(blank):
            known = self._keys[blank.table.name] = KnownKeys(self._server, blank)
        return known

    async def holds(self, form: Form, answers: Answers) -> bool:
        """Whether the answer to its question bears the form out. The next choice goes by that."""
        if isinstance(form, KeyedForm):
            parts = answers.get(question_of(form))
            if parts is not None and sorted(parts) == form.found_in:
                return True
            self._keys[form.table.name].note_change()
            return False
        if await self._is_right(form, answers):
            self._ruled_out.pop(_key(form), None)
            return True
        self._ruled_out[_key(form)] = Expiring(form.table.revision, from_now(_RULED_OUT_SECONDS))
        return False

    async def _is_right(self, form: Form, answers: Answers) -> bool:
        if not form.unless:
            return True
        answer = answers.get(question_of(form))
        if not form.parts:
            return answer == []
        # Parts never get their names back, so a check that comes after this list covers it.
        seen = form.unless, sorted(answer or [])
        if answer and self._checked.get(_key(form)) == seen:
            return True
        objection = _objection(form)
        if (await self._checks.ask([objection])).get(objection) != []:
            return False
        self._checked[_key(form)] = seen
        return True
