"""Higher-order decay: how well random ridge polynomials of each degree follow the label."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from lofistream.arrays.tile import placeholder
from lofistream.data.labels import Labels
from lofistream.data.source import Source
from lofistream.diagnostics.findings import Findings, along
from lofistream.diagnostics.subject import Subject
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import plan_passes
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.features.affine import Project
from lofistream.features.base import FeatureMap
from lofistream.features.positions import Pool
from lofistream.features.weights import Weigh
from lofistream.lofi.labelling import fit_contrasts, target_variance
from lofistream.lofi.whitening import standardizer
from lofistream.naming import split_seed
from lofistream.sums.powers import Powers
from lofistream.sums.spread import Spread

MOST_DEGREE = 5  # beyond it, the matrix of a feature's moments is too badly conditioned
_PILOT_ROWS = 128
_MOST_VALUES, _FEWEST_DRAWS = 2**25, 16  # in the random directions of one representation
_LOST = 1e-9  # a polynomial with less of its power left is a combination of lower ones


@dataclass(frozen=True)
class Ridges:
    subject: Subject
    degree: int
    draws: int

    def seconds(self, source: Source) -> float:
        """As planned."""
        total = 0.0
        for maps in self._representations().values():
            features = Features(source, maps)
            x = features.fields["x"]
            directions = Project(placeholder(x.width, self._draws(), dtype=x.dtype))
            passes = [(Pass((Powers(2 * self.degree),), (Weigh(),)), 1)]
            plan = plan_passes(features.then(directions), passes, self.subject.runner.resources)
            total += plan.estimate.seconds
        return total

    def run(self, source: Source, fitted: bool) -> Findings:
        """`fitted` says whether the filters have seen these rows."""
        subject, names = self.subject, self._representations()
        weighing, freedom = whitened_labels(subject.model.intake.labels, source, subject.runner)
        sums = [self._sums(name, maps, source, weighing) for name, maps in names.items()]
        variance = sums[0][0, 1, 0] / freedom
        # [representation, draw, degree]
        squares, floors = np.stack([_correlations(each) for each in sums], axis=1) / variance
        floors /= source.rows
        excess, floor = squares - floors, floors.mean(axis=1)
        # With few effective dimensions all draws share one noise, which is χ² as each one's is.
        typical, rare = chdtri(freedom, [0.5, 0.05]) / freedom
        chance = rare * subject.copies * floor + fitted * self._optimism()[:, None]
        variables = along(
            "representation",
            "degree",
            mean=excess.mean(axis=1),
            median=np.median(squares, axis=1) - typical * np.median(floors, axis=1),
            error=excess.std(axis=1, ddof=1) / np.sqrt(self._draws()),
            floor=floor,
            resolved=squares.mean(axis=1) > chance,
        )
        variables |= along("representation", representation=list(names))
        variables |= along("degree", degree=1 + np.arange(self.degree))
        facts = {"rows": source.rows, "draws": self._draws(), "training_rows": int(fitted)}
        return Findings(variables, facts)

    def _optimism(self) -> np.ndarray:
        """For each representation, about the most that fitting noise adds to a ρ²: the strongest
        of p quadratic directions reaches 2p/n, and so may each one that a filter keeps."""
        subject = self.subject
        sizes = [0 if layer.basis is None else layer.basis.size for layer in subject.model.layers]
        return 2 * np.cumsum([0, *sizes]) * subject.copies / subject.source.rows

    def _representations(self) -> dict[str, tuple[FeatureMap, ...]]:
        """A feature map is averaged over its positions, which share their directions."""
        model = self.subject.model
        named = {"input": model.maps_before(0)}
        for index in range(len(model.layers)):
            maps = model.maps_before(index + 1)
            sides = Features(self.subject.source, maps).fields["x"].shape[:-1]
            named[f"layer {index}"] = maps + (Pool(sides, "mean"),) * bool(sides)
        return named

    def _draws(self) -> int:
        fields = [Features(self.subject.source, m).fields for m in self._representations().values()]
        afforded = _MOST_VALUES // max(each["x"].width for each in fields)
        return min(self.draws, max(afforded, _FEWEST_DRAWS))

    def _sums(
        self,
        name: str,
        maps: tuple[FeatureMap, ...],
        source: Source,
        weighing: tuple[FeatureMap, ...],
    ) -> np.ndarray:
        subject, draws = self.subject, self._draws()
        x = Features(source, maps).fields["x"]
        rng = np.random.default_rng(split_seed(subject.seed, "ridges", name))
        maps += (Project(rng.standard_normal((x.width, draws), np.float32).astype(x.dtype)),)
        # The polynomials do not depend on this shift and scale, which only keep the powers apart.
        pilot = Features(subject.sample(_PILOT_ROWS, "pilot"), maps)
        (columns,) = run_once(pilot, Pass((Spread(),)), subject.runner)
        scaling = standardizer(columns, (draws,), "float64")
        work = Pass((Powers(2 * self.degree),), (*weighing, scaling))
        return run_once(Features(source, maps), work, subject.runner, f"{name}: decay")[0]


def measure_decay(
    subject: Subject, *, rows: int | None = None, degree: int = 4, draws: int = 256
) -> Findings:
    fitted = subject.was_fitted(len(subject.model.layers) - 1)
    return Ridges(subject, degree, draws).run(subject.sample(rows, "rows"), fitted)


def whitened_labels(
    labels: Labels, source: Source, runner: Runner
) -> tuple[tuple[FeatureMap, ...], int]:
    """Maps that add the centred labels as w, and how many equal, independent parts those have."""
    target_variance(source, labels, runner)  # refuses a constant label
    weigh, contrasts = fit_contrasts(source, labels, "raw", True, runner)
    return ((weigh, *contrasts.maps), contrasts.rank) if contrasts else ((weigh,), 1)


def _correlations(sums: np.ndarray) -> np.ndarray:
    """‖Ê[w q]‖² and Ê[‖w‖² q²] for each orthonormal polynomial q, as [which, draw, degree]."""
    count, moments = len(sums) // 2 + 1, sums.transpose(1, 2, 0)
    plain, weighted = moments[:2][..., np.add.outer(range(count), range(count))]
    polynomials = np.zeros_like(plain)  # [draw, degree, power]
    for k in range(count):
        fresh = np.eye(count)[k] - np.einsum(
            "djp,dp,djr->dr", polynomials, plain[:, k], polynomials
        )
        square = np.einsum("dp,dpr,dr->d", fresh, plain, fresh)
        # A feature with k values or fewer has no polynomial of degree k.
        kept = square > _LOST * plain[:, k, k]
        polynomials[:, k] = fresh / np.sqrt(np.where(kept, square, np.inf))[:, None]
    polynomials = polynomials[:, 1:]
    products = np.einsum("adp,dkp->adk", moments[2:, :, :count], polynomials)
    floors = np.einsum("dkp,dpr,dkr->dk", polynomials, weighted, polynomials)
    return np.stack([(products**2).sum(axis=0), floors])
