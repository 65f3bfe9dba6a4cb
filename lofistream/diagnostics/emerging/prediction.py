"""How many rows each direction needs, predicted without a refit: as published, and our way."""

from dataclasses import dataclass

import numpy as np

from lofistream.diagnostics.emerging.single_rows import SingleRows
from lofistream.diagnostics.emerging.sketch import Sketch, Sketching
from lofistream.diagnostics.emerging.spiked import FEWEST_ROWS, MEASURES, Spiked, half_point
from lofistream.diagnostics.findings import Findings, along
from lofistream.diagnostics.operators import LayerOperator
from lofistream.diagnostics.subject import Subject
from lofistream.errors import InputError
from lofistream.lofi.layers.filter import Filter

MOST_DIRECTIONS, MOST_CONTRASTS = 64, 128
SAMPLE_ROWS, SAMPLE_MAPS = 2**14, 2**11
_NEIGHBOURS = 18  # eigenvectors after those asked about, which they can turn into
_MOST_NOISE = 2048  # matrices, over draws and contrasts
_SETTLED, _FURTHEST = 0.9, 64  # a curve ends at this overlap, or at this many times the rows


@dataclass(frozen=True)
class Prediction:
    operator: LayerOperator
    found: Filter
    count: int
    sketching: Sketching

    @classmethod
    def of(
        cls,
        subject: Subject,
        operator: LayerOperator,
        found: Filter,
        directions: int,
        draws: int,
        sample: int | None = None,
    ) -> "Prediction":
        """`found` is the filter of all the subject's rows. Noise is measured on a `sample`."""
        removed, contrasts = operator.removed(found), operator.contrasts
        known = min(len(found.pairs.values), operator.z.width - removed.shape[1])
        if not known:
            raise InputError("The linear directions fill this layer's input. Remove deflate.")
        sample = sample or (SAMPLE_MAPS if operator.positions else SAMPLE_ROWS)
        sketching = Sketching(
            operator.on(subject.sample(max(sample // 8, 64), "pilot")),
            operator.on(subject.sample(sample, "noise")),
            found.pairs.vectors[:, : min(known, directions + _NEIGHBOURS)],
            removed,
            min(draws, _MOST_NOISE // contrasts.count) if contrasts else draws,
            subject.seed,
            subject.copies,
        )
        return cls(operator, found, min(directions, known), sketching)

    def run(self) -> Findings:
        operator, count, rows = self.operator, self.count, self.operator.features.rows
        operator.runner.progress.step(f"layer {operator.task.index}: predicting emergence")
        sketch, values = self.sketching.run(), self.found.pairs.values[:count]
        sizes, curves = self._curves(sketch)
        # A curve that does not cross ½ starts above it, or never gets there.
        halves = np.array([[half_point(sizes, curve) for curve in each] for each in curves])
        halves = np.where(
            np.isnan(halves), np.where(curves[..., 0] > 0.5, FEWEST_ROWS, np.inf), halves
        )
        largest, dimension = np.array([_residual(sketch, k) for k in range(count)]).T
        with np.errstate(divide="ignore", invalid="ignore"):
            published = sketch.weight_square * (largest / values) ** 2 * dimension
        variables = along(
            "direction",
            direction=1 + np.arange(count),
            eigenvalue=values,
            effective_dimension=dimension,
            published_rows=published,
            predicted_rows=halves[0],
            correlation_rows=halves[1],
            captured_rows=halves[2],
            trusted=halves[0] <= rows / 2,
        )
        variables |= along("direction", "n", **dict(zip(MEASURES, curves, strict=True)))
        sampled = self.sketching.sample.features.rows
        facts = {"layer": operator.task.index, "rows": rows, "sample_rows": sampled}
        return Findings(variables | along("n", n=sizes), facts)

    def _curves(self, sketch: Sketch) -> tuple[np.ndarray, np.ndarray]:
        """Sizes, and the agreement there as [measure, direction, size]."""
        spiked, values = self._spiked(sketch), self.found.pairs.values[: self.count]
        single, carriers = self._single_rows(sketch, spiked), self._carriers(sketch)
        furthest, points = _FURTHEST * self.operator.features.rows, []
        sizes = FEWEST_ROWS << np.arange((furthest // FEWEST_ROWS).bit_length())
        for size in sizes.tolist():
            factors = single.factors(values, size) if single else 1
            # No direction is found before the rows that carry it have been drawn.
            drawn = -np.expm1(-size * carriers)
            points.append(np.minimum(spiked.agreement(size, self.count) * factors, drawn))
            if len(points) > 1 and points[-1][0].min() >= _SETTLED:
                break
        return sizes[: len(points)], np.stack(points, axis=-1)

    def _single_rows(self, sketch: Sketch, spiked: Spiked) -> SingleRows | None:
        variance, total = _bulk(sketch)
        if not (sketch.rows and total):
            return None
        w, features = sketch.rows[0][:, 0], sketch.rows[1][:, : self.count]
        return SingleRows.of(w, features, variance, total, spiked.order)

    def _carriers(self, sketch: Sketch) -> np.ndarray:
        """The share of rows that hold each feature t's energy: Ê‖w‖² (Ê t²)²/Var(w t²).

        Directions whose eigenvalue is rounding error have none.
        """
        own = np.arange(self.count)
        spread = (sketch.noise[..., own, own] ** 2).sum(axis=1).mean(axis=0)
        energy = sketch.weight_square * sketch.moment[own, own] ** 2
        shares = energy / np.maximum(spread, energy).clip(np.finfo(float).tiny)
        return shares * (own < self.found.pairs.numerical_rank)

    def _spiked(self, sketch: Sketch) -> Spiked:
        head, tail = slice(sketch.head), slice(sketch.head, None)
        contrasts, noise = self.operator.contrasts, sketch.noise
        outward, inner = noise[..., head, tail], noise[..., tail, tail]
        coupling = np.einsum("daip,dajp->aij", outward, outward, optimize=True) / len(noise)
        seen, bulk = sketch.moment[tail, tail], 0.0
        if sketch.tail_trace > 0:
            # Noise picks tail directions by their variance. A few probes hold all of it, so they
            # overstate b² as they overstate tr Σ².
            bulk = float((seen @ inner * inner).sum()) / (len(noise) * sketch.tail_trace)
            bulk *= sketch.tail_square / float((seen**2).sum())
            # And a tail direction is shaken by the head too.
            bulk += float(coupling.sum(axis=0).trace()) * sketch.tail_variance / sketch.tail_trace
        variance, total = _bulk(sketch)
        positions = self.operator.terms // self.operator.features.rows
        return Spiked(
            self._head_matrix(sketch),
            np.ascontiguousarray(noise[..., head, head]),
            coupling,
            bulk,
            sketch.covariance,
            sketch.tail_variance,
            self.operator.task.settings.order,
            self._denoised(sketch, head) if contrasts else None,
            contrasts.rank if contrasts else 1,
            self.sketching.shares,
            self.sketching.seed,
            total / (variance * positions or 1),
        )

    def _head_matrix(self, sketch: Sketch) -> np.ndarray:
        """Gaps decide everything, so they come from all the rows wherever the filter has them."""
        known, vector = self.sketching.leading.shape[1], bool(self.operator.contrasts)
        values = self.found.pairs.values[:known] ** (1 + vector)
        rest = self._denoised(sketch, slice(known, sketch.head))
        others, axes = np.linalg.eigh((rest @ rest).sum(axis=0) if vector else rest[0])
        if self.operator.task.settings.order == "magnitude":
            others = others.clip(-abs(values[-1]), abs(values[-1]))
        else:
            others = others.clip(max=values[-1])
        matrix = np.diag(np.append(values, others))
        matrix[known:, known:] = (axes * others) @ axes.T
        return matrix

    def _denoised(self, sketch: Sketch, part: slice) -> np.ndarray:
        """A block of each C_a, shrunk by the share of it that comes from using only a sample."""
        block, noise = sketch.weighted[:, part, part], sketch.noise[..., part, part]
        excess = 1 / self.sketching.sample.features.rows - 1 / self.operator.features.rows
        error, size = excess * float((noise**2).sum()) / len(noise), float((block**2).sum())
        return block * (1 - error / size if size > error else 0)


def predict_emergence(
    subject: Subject, layer: int | None = None, *, directions: int = 6, draws: int = 128
) -> Findings:
    operator = subject.operator(layer)
    _check_labels(operator)
    # The last direction asked about can only be told from neighbours that are known.
    found = operator.leading(directions + 2)
    return Prediction.of(subject, operator, found, directions, draws).run()


def _check_labels(operator: LayerOperator) -> None:
    if (outputs := operator.task.labels.outputs) > MOST_CONTRASTS:
        raise InputError(
            f"Emergence is predicted for at most {MOST_CONTRASTS} classes or label columns, but y "
            f"has {outputs:,}. Measure it instead, with measured_emergence."
        )


def _bulk(sketch: Sketch) -> tuple[float, float]:
    """One direction's variance, and the total: the tail, and as much of each other direction."""
    variances = np.linalg.eigvalsh(sketch.covariance).clip(0)
    variance = sketch.tail_variance or float(np.median(variances))
    return variance, sketch.tail_trace + float(variances[:-1].clip(max=variance).sum())


def _residual(sketch: Sketch, before: int) -> tuple[float, float]:
    """λ₁ and Σ λ/(λ + λ₁), for the eigenvalues of Σ without the first `before` directions.

    The tail counts as equal eigenvalues with its own trace and trace of squares.
    """
    values = np.linalg.eigvalsh(sketch.moment[before : sketch.head, before : sketch.head]).clip(0)
    if not (largest := max(values[-1], sketch.tail_variance)):
        return 0.0, 0.0
    tail = sketch.tail_trace / (largest + sketch.tail_variance)
    return largest, float((values / (values + largest)).sum() + tail)
