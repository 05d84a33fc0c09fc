"""A command in a process of its own, which signals itself at a chosen step.

A step is anything that outlasts the process: a statement that changes ClickHouse, a file that is
written or deleted, a commit, and the edit of the YAML file.
"""

import contextlib
import os
import signal
import sys
from functools import partial

import psutil
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import PyArrowFileIO

from hybridproxy.cli import main
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.commands import delete, maintain, move, resolve, trim  # noqa: F401 - loaded once, in the fork server
from hybridproxy.embedded.node import wait_until
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.writer import DataFiles
from tests.support.forks import CONTEXT

ONLY_EXPORTS = "--only-exports"  # makes `move` a turn of `export_after`, which has no command


class Mortal:
    """`at` is the number of a step, or text that names one. The signal comes just after it."""

    def __init__(self, table, *words, at=None, sign=signal.SIGKILL):
        self._log = table.folder / f"{table.stem}-{os.urandom(4).hex()}.log"
        arguments = table.arguments(words)
        self.process = CONTEXT.Process(
            target=_run, args=[arguments, at, sign, self._log], daemon=True
        )
        self.process.start()
        table.children.append(self.process)

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    @property
    def signalled(self):
        return "signal after" in self.output

    def resume(self):
        # It tells of the signal before it stops, and a SIGCONT in between would be lost.
        process = psutil.Process(self.process.pid)
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the command to stop")
        os.kill(self.process.pid, signal.SIGCONT)
        return self.wait()

    def wait(self):
        self.process.join(240)
        self.process.kill()
        return self.process.exitcode


def _run(arguments, at, sign, log):
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    steps = 0

    def step(name):
        nonlocal steps, at
        steps += 1
        if at == steps or (isinstance(at, str) and at in name):
            at = None
            print(f"signal after {name[:200]}")
            signal.raise_signal(sign)

    def watch(owner, method):
        original = getattr(owner, method)

        def watched(*given, **named):
            result = original(*given, **named)
            step(method)
            return result

        setattr(owner, method, watched)

    stream = ClickHouse.stream

    @contextlib.asynccontextmanager
    async def watched_stream(self, statement, *rest):
        async with stream(self, statement, *rest) as chunks:
            yield chunks
        if "_hp_scratch" in statement:  # of which only the rows count
            if statement.startswith("INSERT"):
                step("scratch")
        elif statement.lstrip().startswith(("CREATE", "DROP")) or "ALTER TABLE" in statement:
            step(statement)

    ClickHouse.stream = watched_stream
    for catalog in (SqlCatalog, RestCatalog):
        watch(catalog, "create_table")
        watch(catalog, "commit_table")
    watch(DataFiles, "_flush")
    watch(DataFiles, "_close")
    watch(IcebergTable, "preview")
    watch(IcebergTable, "_fenced")  # the last moment before a commit
    watch(PyArrowFileIO, "delete")
    watch(move, "set_watermark")
    if ONLY_EXPORTS in arguments:
        arguments.remove(ONLY_EXPORTS)
        move.move = partial(move.move, only_exports=True)
    main(arguments)
