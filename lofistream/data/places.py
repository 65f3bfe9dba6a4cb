"""Paths on a file system or in any fsspec store, and the few things that differ between them."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from lofistream.errors import InputError, StoreError

_SECRET = re.compile(r"://[^/:@]*:(?!\d+/)[^@]*@|\?.*=")
_NETWORK_LIBRARIES = ("botocore", "aiobotocore", "aiohttp")


def is_url(location: object) -> bool:
    return "://" in str(location)


def absolute(location: str | os.PathLike[str], folder: Path = Path()) -> str:
    """A location that means the same on every worker."""
    if not is_url(location):
        return os.path.abspath(folder / Path(location).expanduser())
    if _SECRET.search(str(location)):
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
    fix = ' In the lofistream folder, run pip install ".[s3]".' * missing
    return InputError(f"Cannot open {location}: {str(error).rstrip('.')}.{fix}")


def make_folder(path: Path) -> None:
    """Object stores have no folders, and would make a bucket."""
    if not is_url(path) or cast(Any, path).protocol not in ("s3", "s3a", "gs", "gcs", "az", "abfs"):
        path.mkdir(parents=True, exist_ok=True)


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


def put(path: Path, text: str) -> None:
    """Write a file that is never seen in part."""
    make_folder(path.parent)
    draft = path if is_url(path) else path.with_name(f"{path.name}.partial")
    draft.write_bytes(text.encode())
    if draft is not path:
        draft.replace(path)


@contextmanager
def reaching_stores() -> Iterator[None]:
    """A store's own library raises types that nobody would catch, and that may not pickle."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in _NETWORK_LIBRARIES:
            raise
        raise StoreError(
            f"The object store failed ({error}). Check its address and your credentials, and "
            "run the command again: finished work is kept."
        ) from None
