"""TLS contexts that follow their files, so that certificates are renewed without a restart."""

from __future__ import annotations

import functools
import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from hybridproxy.errors import HybridError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Reloaded(Generic[T]):
    """Something built from certificate files, and built again when they change."""

    def __init__(self, files: list[Path], build: Callable[[], T]) -> None:
        self._files, self._build = files, build
        self._seen = self._stamps()
        self._current = self._load()

    def current(self) -> T:
        if (stamps := self._stamps()) != self._seen:
            self._seen = stamps
            try:
                self._current = self._load()
            except HybridError as error:  # such as a new certificate beside the old key
                log.warning("%s The previous certificates stay in use.", error)
        return self._current

    def _load(self) -> T:
        try:
            return self._build()
        except OSError as error:
            names = ", ".join(map(str, self._files))
            raise HybridError(f"Cannot load {names} for TLS: {error.strerror or error}.") from error

    def _stamps(self) -> list[tuple[int, int, int]] | None:
        try:
            return [(s.st_ino, s.st_mtime_ns, s.st_size) for s in map(Path.stat, self._files)]
        except OSError:
            return None


class _Reloading(ssl.SSLContext):
    """Event loops call `wrap_bio` for each new connection: the moment to look at the files."""

    def follow(self, files: list[Path], build: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
        self._context = Reloaded(files, build)
        return self

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        return self._context.current().wrap_bio(*args, **kwargs)


def listener_context(cert: Path, key: Path, client_ca: Path | None) -> ssl.SSLContext:
    def build() -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert, key, password="")  # never prompt for a passphrase
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    files = [cert, key, *([client_ca] if client_ca else [])]
    return _Reloading(ssl.PROTOCOL_TLS_SERVER).follow(files, build)


@functools.cache
def upstream_context(ca: Path | None) -> ssl.SSLContext:
    """Trusts `ca` alone, or without one the system's authorities."""
    if ca is None:
        return ssl.create_default_context()
    return _Reloading(ssl.PROTOCOL_TLS_CLIENT).follow(
        [ca], lambda: ssl.create_default_context(cafile=ca)
    )
