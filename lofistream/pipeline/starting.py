"""A folder to start from: a commented pipeline, and the examples that come with the package."""

import shutil
from pathlib import Path

from lofistream.errors import InputError

_SHIPPED = Path(__file__).parents[1] / "shipped"


def init(folder: str | Path) -> dict[Path, bool]:
    """Each file, and whether it was written. One that is there already is left alone."""
    written = {}
    for source in [_SHIPPED / "pipeline.toml", *sorted(_SHIPPED.glob("*/**/*"))]:
        if not source.is_file():
            continue
        target = Path(folder) / source.relative_to(_SHIPPED)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise InputError(f"{target.parent} cannot be a folder. Choose another DIR.") from None
        written[target] = not (target.exists() or target.is_symlink())
        if written[target]:
            shutil.copyfile(source, target)
    return written
