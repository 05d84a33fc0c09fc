"""A TCP relay on loopback. Over several ports it is a load balancer; with a delay, a network."""

import contextlib
import itertools
import socket
import socketserver
import threading
import time
from dataclasses import dataclass

_METHODS = (b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")


@dataclass
class Traffic:
    port: int = 0
    delay: float = 0  # seconds, before each HTTP request
    requests: int = 0
    received: int = 0  # bytes of the responses


@contextlib.contextmanager
def relay(*ports):
    turns, traffic, counting = itertools.cycle(ports), Traffic(), threading.Lock()

    def copy(source, target, is_response):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(2**20):
                begins = not is_response and data.startswith(_METHODS)
                with counting:
                    traffic.requests += begins
                    traffic.received += len(data) * is_response
                time.sleep(traffic.delay * begins)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    class Connection(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", next(turns))) as upstream:
                back = threading.Thread(
                    target=copy, args=(upstream, self.request, True), daemon=True
                )
                back.start()
                copy(self.request, upstream, False)
                back.join()

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 256

    with Server(("127.0.0.1", 0), Connection) as server:
        traffic.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield traffic
        finally:
            server.shutdown()
