"""Sends a history's statements through a proxy, which is sometimes killed in the middle of one."""

import contextlib
import os
import signal
import threading
import time
from http.client import HTTPException

import psutil

from hybridproxy.embedded.node import wait_until

_WAITING = {"mutations_sync": "1", "async_insert": "0", "final": "1"}
_UNDROPPABLE = {"database_atomic_wait_for_drop_and_detach_synchronously": "0"}
# A statement publishes the view some three times.
_MOST_SECONDS_AFTER_A_PUBLICATION = 0.6


class ThroughTheProxy:
    """Use it in `with`."""

    def __init__(self, history):
        self._history, self._table = history, history.table
        self._lifetime = contextlib.ExitStack()

    def __enter__(self):
        self.hybrid = self._lifetime.enter_context(self._history.proxy())
        return self

    def __exit__(self, *_):
        self._lifetime.close()

    def send(self, template, may_be_killed=False):
        """On the plain table too, unless it is refused or never begun. Tells whether it ran."""
        history, table = self._history, self._table
        history.story.append(f"  through the proxy: {template}")
        if may_be_killed and not table.cluster and history.pick.random() < 0.3:
            reply = self._ask_and_kill(template)
        else:
            reply = self._ask(template)
        if reply is None:
            return self._has_run_in_the_end(template)
        if "Nothing was done" in reply.text and "NOT_IMPLEMENTED" in reply.text:
            history.tally["refused by the proxy"] += 1
            return False
        plain = self._on(table.nodes[0], template, table.plain)
        assert (reply.status == 200) == (plain.status == 200), (reply.text, plain.text)
        for node in table.shards[1:]:  # as ON CLUSTER would, which these servers cannot run
            assert self._on(node, template, table.local).status == reply.status
        history.tally["carried out by the proxy"] += 1
        return True

    def send_in_vain(self, template):
        """One on the whole database may be refused for the table of another history."""
        self._history.story.append(f"  through the proxy: {template}")
        said = self._ask(template).text
        assert "Nothing was done" in said or "No answer is given" in said, said
        self._history.tally["refused by the proxy"] += 1

    def _on(self, endpoint, template, name):
        return endpoint.request(self._history.statement(template, name), _WAITING | _UNDROPPABLE)

    def _ask(self, template):
        return self._on(self.hybrid, template, self._table.local)

    def _ask_and_kill(self, template):
        """Gives the reply, if that came first."""
        history, replies = self._history, []
        publications = history.pick.randrange(1, 4)
        seconds = history.pick.random() ** 2 * _MOST_SECONDS_AFTER_A_PUBLICATION

        def ask():
            with contextlib.suppress(OSError, HTTPException):
                replies.append(self._ask(template))

        asking, last = threading.Thread(target=ask), self._serial() + publications
        asking.start()
        while asking.is_alive() and self._serial() < last:
            time.sleep(0.03)
        asking.join(seconds)
        if asking.is_alive():
            history.story.append(f"    killed {seconds:.2f} s after publication {publications}")
            history.tally["killed in a statement"] += 1
            for process in [*psutil.Process(self.hybrid.pid).children(), self.hybrid.process]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            asking.join()
            self._lifetime.close()
            self.__enter__()
        return replies[0] if replies else None

    def _serial(self):
        name = self._table.view.removeprefix("db.")
        serial = """toUInt64OrZero(extract(comment, '"serial":([0-9]+)'))"""
        return int(
            self._table.sql(f"SELECT max({serial}) FROM system.tables WHERE name = '{name}'")
        )

    def _has_run_in_the_end(self, template):
        """It must be whole or not begun, and the next proxy sees to that by itself."""
        history, table = self._history, self._table

        def is_finished():
            said = table.run("statements")
            return not any(each in said for each in ("is with", "is being", "takes the", "get on"))

        wait_until(is_finished, "the next proxy to finish the statement", 120)
        if history.is_as_the_plain_tables(self.hybrid):
            history.tally["killed before it began"] += 1
            return False
        self._on(table.nodes[0], template, table.plain)
        return True
