"""Who would lose rows or rights to a trim. These are the guards of `trim` itself."""

from __future__ import annotations

from hybridproxy.mover.preflight.readers import losing_history
from hybridproxy.mover.progress import Progress
from hybridproxy.sql.quote import readable
from hybridproxy.tables.fence.preflight import lacking_for_readers
from hybridproxy.tables.fence.rules import read_rules
from hybridproxy.trial.real_table import RealTable


class _Notes(Progress):
    def __init__(self) -> None:
        self.lines: list[str] = []

    def note(self, text: str) -> None:
        self.lines.append(text.removeprefix("Warning: "))


async def round_the_proxy(real: RealTable) -> list[str]:
    """Also those that would not stop a trim. On its way, it has the query logs written out."""
    notes = _Notes()
    return [*await losing_history(real.pair, real.old_partitions, notes), *notes.lines]


async def losing_access(real: RealTable) -> list[str]:
    """A line for each account or role that reads the rows now, and could not in the lake."""
    definition, found = real.pair.definition, []
    columns = [column.name for column in definition.columns]
    for replica in real.pair.replicas.awake:
        rules = await read_rules(replica, definition)
        for table in sorted(rules.unreadable):
            found.append(f"it is not known, since the proxy's account may not read {table}")
        accounts = rules.accounts
        for grant in lacking_for_readers(definition, accounts):
            found.append(f"{grant.rpartition(' TO ')[2]} needs: {grant}")
        for grantee in accounts.grantees:
            reads_now = accounts.granted(grantee, real.name, columns)
            if reads_now and not accounts.readable(grantee, definition.name, columns):
                found.append(
                    f"{readable(grantee.name)} may read {real.name}, but not {definition.name}"
                )
    return list(dict.fromkeys(found))
