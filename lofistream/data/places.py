"""Paths on a file system or in any fsspec store, and the few things that differ between them."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from lofistream.errors import InputError, StoreError

# A password, a token in the place of a web user's name, or a signature.
SECRET_URL = re.compile(r"://[^/:@\s]*:(?!\d+/)[^@\s]*@|https?://[^/@\s]*@|://[^?\n]*\?\S*=")
_GLIMPSE_BYTES = 2**16
_NETWORK_LIBRARIES = ("botocore", "aiobotocore", "aiohttp")


def is_url(location: object) -> bool:
    return "://" in str(location)


def absolute(location: str | os.PathLike[str], folder: Path = Path()) -> str:
    """A location that means the same on every worker."""
    if not is_url(location):
        return os.path.abspath(folder / Path(location).expanduser())
    if SECRET_URL.search(str(location)):
        raise InputError(
            "A URL holds a password or a signature, which would reach logs and run folders. "
            "Put it in the environment, or in fsspec's configuration."
        )
    return str(location)


def place(location: str | os.PathLike[str]) -> Path:
    """A path, or for a URL something that acts as one."""
    if not is_url(location):
        return Path(location).expanduser().resolve()
    from upath import UPath

    try:
        # Other processes write there too, so no listing may be remembered.
        path = UPath(absolute(location), use_listings_cache=False)
        path.fs  # noqa: B018  (imports the store's library)
    except InputError:
        raise
    except (ImportError, ValueError) as error:
        raise cannot_open(location, error) from None
    return cast(Path, path)


def cannot_open(location: object, error: Exception) -> InputError:
    missing = isinstance(error, ImportError) and str(location).startswith("s3")
    fix = ' Run pip install "lofistream[s3]".' * missing
    return InputError(f"Cannot open {location}: {str(error).rstrip('.')}.{fix}")


def make_folder(path: Path) -> None:
    """Object stores have no folders, and would make a bucket."""
    if not is_url(path) or cast(Any, path).protocol not in ("s3", "s3a", "gs", "gcs", "az", "abfs"):
        path.mkdir(parents=True, exist_ok=True)


def root_of(url: Path) -> Path:
    """The bucket."""
    return list(url.parents)[-1] if url.parents else url


def entries(folder: Path) -> list[Path]:
    """What is in a folder, if there is one."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(path: Path) -> None:
    """A file or a whole tree, if it is there."""
    with suppress(FileNotFoundError):
        if is_url(path):
            cast(Any, path).fs.rm(cast(Any, path).path, recursive=True)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def remove_if_empty(folder: Path) -> None:
    if not is_url(folder):
        with suppress(OSError):
            folder.rmdir()


def listing(location: str) -> dict[str, dict[str, Any]]:
    """The size and time stamps of every file under a folder. Links are followed."""
    if is_url(location):
        from fsspec.core import url_to_fs

        system, folder = url_to_fs(location, use_listings_cache=False)
        found = system.find(folder, detail=True)
        return {path.removeprefix(folder).lstrip("/"): info for path, info in found.items()}
    files = {}
    for folder, _, names in os.walk(location, followlinks=True):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(file := f"{folder}/{name}")
                key = file.removeprefix(location).lstrip("/")
                files[key] = {"size": status.st_size, "mtime": status.st_mtime}
    return files


def glimpse(file: Path) -> str:
    """A hash of a file's ends, to tell apart files of one size and time, as an archive leaves."""
    with file.open("rb", buffering=0) as stream:
        head = stream.read(_GLIMPSE_BYTES)
        stream.seek(max(stream.seek(0, os.SEEK_END) - _GLIMPSE_BYTES, 0))
        return hashlib.sha256(head + stream.read()).hexdigest()


def get(path: Path) -> bytes:
    """In one request, so that a file that is replaced meanwhile is still read whole."""
    return cast(Any, path).fs.cat_file(cast(Any, path).path) if is_url(path) else path.read_bytes()


def aside(path: Path) -> Path:
    """Where a file or a store lies until it is whole. No two writers get the same name."""
    return path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that appears, replacing what was there, only if the block succeeds."""
    make_folder(path.parent)
    draft = aside(path)
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def put(path: Path, text: str) -> None:
    """Write a file that is never seen in part."""
    if is_url(path):
        make_folder(path.parent)
        path.write_bytes(text.encode())
    else:
        with new_file(path) as file:
            file.write(text.encode())


@contextmanager
def reaching_stores() -> Iterator[None]:
    """A store's own library raises types that nobody would catch, and that may not pickle."""
    try:
        yield
    except Exception as error:
        # s3fs turns a server's error into a plain OSError, and its verdicts into subclasses.
        origin = error.__cause__ if type(error) is OSError else error
        if type(origin).__module__.partition(".")[0] not in _NETWORK_LIBRARIES:
            raise
        raise StoreError(
            f"The object store failed ({error}). Check its address and your credentials, and "
            "run the command again: finished work is kept."
        ) from None
