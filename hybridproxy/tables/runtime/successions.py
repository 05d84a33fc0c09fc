"""What an observer must know of tables in place that have lost their names, or are about to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hybridproxy.model import TableName
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.dependents import Reader


@dataclass(frozen=True)
class Successions:
    definitions: Mapping[TableName, Definition]
    turned_up: Mapping[str, TableName]  # the names of the `sought` tables, by their UUIDs

    @property
    def sought(self) -> set[str]:
        return {*self._replaced, *self._set_aside}

    @property
    def arriving(self) -> set[TableName]:
        """The names of tables that are about to be published with the history that they had."""
        names = {self.turned_up[uuid] for uuid in self._set_aside if uuid in self.turned_up}
        for definition in self.definitions.values():
            if definition.parting:
                names.update(definition.parting.successors)
        return names

    @property
    def readers(self) -> list[Reader]:
        """Each holds only the hot rows of the table whose name it had."""
        return [
            Reader(self.turned_up[uuid], "new name of it", f"SELECT * FROM {name.sql}")
            for uuid, name in self._replaced.items()
            if uuid in self.turned_up
        ]

    @property
    def _replaced(self) -> dict[str, TableName]:
        found: dict[str, TableName] = {}
        for name, definition in self.definitions.items():
            if (witnessed := definition.witnessed) and witnessed.is_replaced:
                found |= dict.fromkeys((*witnessed.uuids, *witnessed.front_uuids), name)
        return found

    @property
    def _set_aside(self) -> list[str]:
        former = (each for definition in self.definitions.values() for each in definition.former)
        return [uuid for each in former for uuid in each.uuids]
