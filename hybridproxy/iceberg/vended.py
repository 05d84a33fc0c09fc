"""Storage under keys that a catalog hands out, and that expire. Everything here blocks."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import IO, Self

from pyiceberg.catalog import Catalog
from pyiceberg.io import S3_SESSION_TOKEN, FileIO, InputFile, OutputFile, OutputStream
from pyiceberg.typedef import Properties

_EXPIRES_AT = "s3.session-token-expires-at-ms"
_LONGEST_SECONDS = 60  # not every catalog says when its keys expire
_IN_MEMORY_BYTES = 8 * 2**20


def has_vended_keys(catalog: Catalog, io: FileIO) -> bool:
    token = io.properties.get(S3_SESSION_TOKEN)
    return bool(token) and token != catalog.properties.get(S3_SESSION_TOKEN)


class RenewingFileIO(FileIO):
    """Asks for new keys long before the present ones expire.

    An upload keeps the keys that it began with, and a data file may be open for hours. So a file
    is written to the temporary folder, and uploaded when it is closed.
    """

    def __init__(self, io: FileIO, renew: Callable[[], FileIO]) -> None:
        self._renew = renew
        self._adopt(io)

    @property
    def properties(self) -> Properties:  # type: ignore[override]
        return self._current().properties

    def new_input(self, location: str) -> InputFile:
        return self._current().new_input(location)

    def new_output(self, location: str) -> OutputFile:
        return _SpooledFile(location, self)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        self._current().delete(location)

    def upload(self, location: str, overwrite: bool, content: IO[bytes]) -> None:
        try:
            _copy(content, self._current().new_output(location), overwrite)
        except FileExistsError:
            raise
        except OSError:  # the keys may have expired on the way
            self._adopt(self._renew())
            _copy(content, self._io.new_output(location), overwrite)

    def _current(self) -> FileIO:
        if time.monotonic() >= self._renew_at:
            self._adopt(self._renew())
        return self._io

    def _adopt(self, io: FileIO) -> None:
        left = float(io.properties.get(_EXPIRES_AT, "inf")) / 1000 - time.time()
        self._io, self._renew_at = io, time.monotonic() + min(left / 2, _LONGEST_SECONDS)


def _copy(content: IO[bytes], file: OutputFile, overwrite: bool) -> None:
    content.seek(0)
    with file.create(overwrite) as stream:
        shutil.copyfileobj(content, stream, _IN_MEMORY_BYTES)


class _SpooledFile(OutputFile):
    def __init__(self, location: str, io: RenewingFileIO) -> None:
        super().__init__(location)
        self._io = io

    def __len__(self) -> int:
        return len(self.to_input_file())

    def exists(self) -> bool:
        return self.to_input_file().exists()

    def to_input_file(self) -> InputFile:
        return self._io.new_input(self.location)

    def create(self, overwrite: bool = False) -> OutputStream:
        return _Spool(partial(self._io.upload, self.location, overwrite))


class _Spool:
    def __init__(self, upload: Callable[[IO[bytes]], None]) -> None:
        self._upload = upload
        self._content = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115

    @property
    def closed(self) -> bool:
        return self._content.closed

    def write(self, b: bytes) -> int:
        return self._content.write(b)

    def tell(self) -> int:
        return self._content.tell()

    def close(self) -> None:
        if not self.closed:
            with self._content:
                self._upload(self._content)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self._content.close()
        self.close()
