"""Reading a file's bytes by range, even where it can only be read forwards."""

import bz2
import codecs
import gzip
import lzma
import os
import threading
import weakref
import zipfile
import zlib
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from lofistream.data.places import glimpse, is_url, place
from lofistream.data.reading import option
from lofistream.errors import InputError

COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst")
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile)
_STEP = 2**22


def file_path(location: str) -> Path:
    """Links are not followed, as a file's own name tells its format."""
    return place(location) if is_url(location) else Path(location)


def stamp(location: str) -> list[Any]:
    """Changes when the file does."""
    status = file_path(location).stat()
    seen = "" if is_url(location) else glimpse(Path(location))
    return [os.path.basename(location), status.st_size, str(status.st_mtime), seen]


def plain_name(location: str) -> str:
    """A file's name in lower case, without the suffix of its compression."""
    stem, suffix = os.path.splitext(name := os.path.basename(location).lower())
    return stem + ".tar" * (suffix == ".tgz") if suffix in COMPRESSED else name


@dataclass
class Cursor:
    """An open stream, and the `last` thing read from it, which began at `start`."""

    stream: Any
    key: Hashable = None
    start: int = 0
    last: Any = b""
    closing: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        weakref.finalize(self, self.closing.close)


class Cursors:
    """Streams between reads. A lane finds its own again, so it skips to its first row only once."""

    def __init__(self) -> None:
        self._idle: list[Cursor] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursors, ()

    def take(self, key: Hashable, position: int) -> Cursor | None:
        """The nearest one that has not gone past `position`."""
        with self._lock:
            behind = [c for c in self._idle if c.key == key and c.start <= position]
            nearest = max(behind, key=lambda cursor: cursor.start, default=None)
            self._idle = [cursor for cursor in self._idle if cursor is not nearest]
            return nearest

    def close_oldest(self) -> None:
        with self._lock:
            self._idle = self._idle[1:]

    def give(self, cursor: Cursor) -> None:
        with self._lock:
            self._idle = [*self._idle[-(os.cpu_count() or 1) :], cursor]


class Bytes:
    """A file, or the `member` of a zip file, unpacked. Text in another `encoding` becomes UTF-8."""

    def __init__(self, location: str, member: str | None = None, encoding: str = "utf-8") -> None:
        self.location, self._member, self._encoding = location, member, encoding
        self.where = f"{location}/{member}" if member else location
        self._suffix = os.path.splitext(location)[1].lower()
        self.seekable = not member and self._suffix not in COMPRESSED and encoding == "utf-8"
        self._cursors = Cursors()

    def fingerprint(self) -> list[Any]:
        return [stamp(self.location), self._member, self._encoding]

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack, self._naming_damage():
            yield self._open(stack)

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes only at the end."""
        (data,) = self.spans([offset], size)
        return data

    def spans(self, offsets: Iterable[int], size: int) -> Iterator[bytes]:
        if not self.seekable:
            yield from (self._forwards(offset, size) for offset in offsets)
            return
        with self.opened() as file:
            for offset in offsets:
                file.seek(offset)
                yield file.read(size)

    def finish(self, end: int) -> None:
        """Read on from the last byte wanted, as a checksum is compared only at the very end."""
        if not self.seekable:
            self._forwards(end, 1)

    def _forwards(self, offset: int, size: int) -> bytes:
        with self._naming_damage():
            if not (cursor := self._cursors.take(None, offset)):
                cursor = Cursor(None)
                cursor.stream = self._open(cursor.closing)
            data, position = cursor.last[offset - cursor.start :], cursor.start + len(cursor.last)
            while position < offset and (step := cursor.stream.read(min(offset - position, _STEP))):
                position += len(step)
            while len(data) < size and (step := cursor.stream.read(size - len(data))):
                data += step
        cursor.start, cursor.last = offset, data
        self._cursors.give(cursor)
        return data[:size]

    def _open(self, stack: ExitStack) -> Any:
        stream: Any = stack.enter_context(file_path(self.location).open("rb"))
        if self._member:
            stream = stack.enter_context(zipfile.ZipFile(stream)).open(self._member)
        elif self._suffix == ".zst":
            import pyarrow

            stream = pyarrow.CompressedInputStream(stream, "zstd")
        elif self._suffix in COMPRESSED:
            stream = {".bz2": bz2, ".xz": lzma}.get(self._suffix, gzip).open(stream)
        stack.enter_context(stream)
        if self._encoding != "utf-8":
            return codecs.EncodedFile(stream, "utf-8", self._encoding)
        return stream

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise not_text(self.where, self._encoding) from None
        except (*_DAMAGE, OSError, NotImplementedError) as error:
            if getattr(error, "errno", None):  # the system's failure, not the file's
                raise
            raise damaged(self.where, error) from None


def damaged(where: str, cause: object) -> InputError:
    return InputError(f"{where} is damaged or cut short ({cause}). Copy or make it again.")


def not_text(where: str, encoding: str = "utf-8") -> InputError:
    return InputError(
        f"{where} is not {encoding.upper()} text. Save it as UTF-8, or name its encoding, such as "
        f"cp1252 or utf-16, with {option('encoding')}."
    )
