"""Flip augmentation."""

import numpy as np

from lofistream.arrays.device import Array, namespace
from lofistream.arrays.tile import row_bytes
from lofistream.data.selection import Selection
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.errors import InputError
from lofistream.naming import digest


class Mirrored(Selection):
    """Each row, and after it the same with x reversed along the axis before its channels."""

    def __init__(self, base: Source) -> None:
        if len(shape := base.fields["x"].shape) < 2:
            raise InputError(
                f"data.flip mirrors images or sequences, but a row of x has the shape {shape}. "
                "Store x as [sample, height, width, channel], or remove it."
            )
        super().__init__(base, 2 * base.rows)
        self.chunk_rows = 2 * base.chunk_rows

    def origins(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) // 2

    def reader(self) -> Reader:
        read_base = self._base.reader()

        def read(start: int, stop: int) -> dict[str, Array]:
            arrays = {}
            for name, rows in read_base(start // 2, (stop + 1) // 2).items():
                mirrored = rows[..., ::-1, :] if name == "x" else rows
                pairs = namespace(rows).stack([rows, mirrored], axis=1).reshape(-1, *rows.shape[1:])
                arrays[name] = pairs[start % 2 :][: stop - start]
            return arrays

        return read

    def read_cost(self, rows: int) -> ReadCost:
        base, size = self._base.read_cost(rows // 2 + 1), row_bytes(self.fields)
        copying = size / (5e8 if self.device == "cpu" else 2e11)
        return ReadCost(base.seconds / 2 + copying, base.memory + (rows + 2) * size)

    def fingerprint(self) -> str:
        return digest(self._base.fingerprint(), "mirrored")
