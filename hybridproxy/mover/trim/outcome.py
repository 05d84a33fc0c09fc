"""What a trim has freed, and what has stayed."""

from __future__ import annotations

from dataclasses import dataclass, field

from rich.filesize import decimal

from hybridproxy.errors import command_line
from hybridproxy.model import TableName


@dataclass
class TrimOutcome:
    partitions: list[str] = field(default_factory=list)
    rows: int = 0
    size: int = 0  # on all replicas
    shared: list[str] = field(default_factory=list)  # another hybrid table serves rows of them
    kept: dict[str, str] = field(default_factory=dict)  # partition -> why
    late_rows: int = 0  # that stay, and that queries see
    readers: list[str] = field(default_factory=list)  # who would lose history

    def summary(self, name: TableName, verb: str = "freed") -> str:
        freed = f"{len(self.partitions):,} partitions: {self.rows:,} rows, {decimal(self.size)}"
        lines = [f"{name}: {verb} {freed if self.partitions else 'nothing'}."]
        if self.shared:
            some = ", ".join(self.shared[:5]) + (", ..." if len(self.shared) > 5 else "")
            lines.append(f"Partitions whose rows another hybrid table serves stay: {some}.")
        lines += [f"Partition {partition} stays: {why}" for partition, why in self.kept.items()]
        if self.late_rows:
            lines.append(
                f"{self.late_rows:,} late rows stay until the next move carries them over."
            )
        if self.readers:
            lines += ["These would lose history:", *(f"  {line}" for line in self.readers)]
            forced = command_line("trim", name, "--force")
            lines.append(f"Point them at the hybrid table, or go on with: {forced}")
        return "\n".join(lines)
