"""Reading the TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from lofistream.data.stores import require_path
from lofistream.errors import InputError

MOST_BYTES = 10**6


def read_toml(path: Path, kind: str = "pipeline") -> dict[str, Any]:
    require_path(path)
    if path.is_dir() or path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is not a TOML file of at most 1 MB. Give the {kind} file.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, true and false are "
            "lower case, and paths use / rather than \\."
        ) from None
