"""Binding the listeners, before anything else starts."""

from __future__ import annotations

import contextlib
import errno
import resource
import socket
import sys
from typing import NamedTuple

from hybridproxy.config.server import host_and_port
from hybridproxy.errors import HybridError

BACKLOG = 4096


class Listening(NamedTuple):
    """One worker's sockets."""

    http: socket.socket
    native: socket.socket | None = None

    @property
    def descriptors(self) -> tuple[int, ...]:
        return tuple(each.fileno() for each in self if each)

    def close(self) -> None:
        for each in self:
            if each:
                each.close()


def bind(address: str, where: str, count: int = 1) -> list[socket.socket]:
    """One listening socket for each of `count` workers. `where` names the key, for messages."""
    try:
        family, *_, resolved = min(
            socket.getaddrinfo(*host_and_port(address), 0, socket.SOCK_STREAM)
        )
        first = socket.create_server(resolved, family=family, backlog=BACKLOG)
        if count == 1 or sys.platform != "linux":
            return [first, *(first.dup() for _ in range(count - 1))]
        # Linux spreads connections evenly over sockets that share a port. It would as gladly
        # share it with another proxy, which binding it alone first has ruled out.
        first.close()
        return [
            socket.create_server(resolved, family=family, backlog=BACKLOG, reuse_port=True)
            for _ in range(count)
        ]
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise HybridError(
                f"{where}: {address} is already in use. "
                "Stop the program that listens there, or choose another port."
            ) from error
        raise HybridError(f"{where}: cannot listen on {address}: {error.strerror}.") from error


def allow_many_files() -> None:
    """Each running query holds two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
