"""Fetching a recipe's files from their publisher."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from lofistream.data.places import is_url, new_file
from lofistream.data.reading import Files, option
from lofistream.data.writing import is_vacant
from lofistream.errors import InputError, StoreError

_TIMEOUT_SECONDS = 60


def ensure_copy(files: Files, waiting: Callable[[str], None]) -> None:
    """Nothing is fetched unless the user asked for it."""
    folder = Path(files.source)
    if files.download and not files.downloads:
        raise InputError(
            f"There is nothing to download for {folder}. Get a copy from its publisher."
        )
    if files.download:
        for url, checksum in files.downloads.items():
            if not (path := folder / url.rpartition("/")[2]).is_file():
                _fetch(url, checksum, path, waiting)
    elif files.has_test and not is_url(files.source) and is_vacant(folder):
        fetch = f", or fetch one with {option('download')}" * bool(files.downloads)
        raise InputError(
            f"There is no copy in {folder}. Give the folder of your copy with --set source=FOLDER "
            f"(data.train.source in a pipeline){fetch}."
        )


def _fetch(url: str, checksum: str, path: Path, waiting: Callable[[str], None]) -> None:
    import http.client
    import urllib.request

    if not url.startswith(("https://", "http://")) or path.is_dir():
        raise InputError(f"Cannot download {url}: it must be the HTTP address of a file.")
    received = hashlib.md5(usedforsecurity=False)
    with new_file(path) as file:
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                while piece := response.read(2**20):
                    waiting(f"downloading {url}")
                    received.update(piece)
                    file.write(piece)
        except (OSError, http.client.HTTPException) as error:
            raise StoreError(
                f"Cannot download {url} ({error}). Try again, or put a copy in {path.parent}."
            ) from None
        if received.hexdigest() != checksum.lower():
            raise InputError(
                f"{url} is not the file that the recipe lists: its MD5 is {received.hexdigest()}, "
                f"not {checksum}. Try again, or put a copy in {path.parent}."
            )
