"""The user's files -> a data set."""

from pathlib import Path

from lofistream.data.images import ImageFolder
from lofistream.data.writing import claim_output
from lofistream.engine.execution import Execution
from lofistream.engine.passes import Features, Pass
from lofistream.engine.stream import write_once


def ingest_images(
    folder: Path, store: str | Path, size: tuple[int, int] | None, execution: Execution
) -> ImageFolder:
    path, images = claim_output(store), ImageFolder(folder, size)
    with execution.runner() as runner:
        work = Pass(writes=("x", "y"))
        write_once(Features(images), work, runner, path, "data", "reading images", compress=True)
    return images
