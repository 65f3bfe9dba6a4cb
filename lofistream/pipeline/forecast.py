"""The plan of a whole run, made from shapes alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from lofistream.arrays.device import array_bytes
from lofistream.arrays.tile import placeholder, row_bytes
from lofistream.data.sink import planned_store
from lofistream.data.source import Zip
from lofistream.display import Display
from lofistream.engine import rates
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Estimate, Plan
from lofistream.engine.planner import plan_passes
from lofistream.engine.resources import Resources
from lofistream.errors import BudgetError, format_bytes, format_seconds
from lofistream.features.affine import Cast, Standardize
from lofistream.features.base import FeatureMap, trace_maps
from lofistream.lofi.outputs import planned_scores, scoring
from lofistream.lofi.rank.rehearsal import Rehearsal
from lofistream.lofi.rank.vetting import Vetting, is_tested, plan_noise, widest
from lofistream.pipeline.job import Job
from lofistream.sums.spread import Spread

WRITE_BACK, WRITE_LABELS = Pass(writes=("x", "y")), Pass(writes=("y",))
_WIDEST_STORED = 2**14  # unless it is asked for


@dataclass(frozen=True, repr=False)
class Forecast:
    steps: dict[str, tuple[str, Plan]]  # by name: the route, if any, and the plan
    lifted: tuple[bool, ...]  # for each layer, whether its lifted features are stored
    resources: Resources  # with the model's own parameters counted

    @property
    def total(self) -> Estimate:
        return sum((plan.estimate for _, plan in self.steps.values()), Estimate())

    def __repr__(self) -> str:
        return _display(self).text()

    def _repr_html_(self) -> str:
        return _display(self).html()


def forecast(job: Job, resources: Resources) -> Forecast:
    """Raises if a rank is too high or a step cannot fit, before any of x is read."""
    train, precision = job.train(), job.pipeline.precision
    x = train.fields["x"]
    first: FeatureMap = Cast(precision)
    if job.pipeline.data.standardize:
        first = Standardize(placeholder(x.width), placeholder(x.width), precision)
    layers = []
    estimator = job.estimator
    recovering = estimator.planned(first.fields(train.fields)["x"]) if estimator else ()
    maps: tuple[FeatureMap, ...] = (first, *recovering)
    asked, tasks = job.layers, []
    for task in asked:
        tasks.append(widest(task, Features(train, maps)))
        layers.append(tasks[-1].planned(trace_maps(maps, train.fields)[0]["x"], train.rows))
        maps += layers[-1].maps
    job = replace(job, layers=tuple(tasks))
    # The client holds every map, and each filter's float64 eigenvectors beside its basis.
    copies = [2 + 2 * bool(task.settings.refine) for task in job.layers]
    vectors = sum(n * array_bytes(a.projection) for n, a in zip(copies, layers, strict=True))
    vetting = Vetting(Rehearsal(asked, train, lambda _: (first, *recovering)), bool(estimator))
    networks = 1 + any(map(vetting.rehearses, asked))
    resources = resources.holding(networks * (array_bytes(maps) + vectors))

    if correction := job.correction:
        resources = resources.holding(correction.held_bytes(layers))

    steps: dict[str, tuple[str, Plan]] = {}

    def add(name: str, features: Features, work: Pass) -> Plan:
        with _naming(name):
            steps[name] = "", plan_passes(features, [(work, 1)], resources)
        return steps[name][1]

    if job.costly_labels:
        plan = add("labels", Features(train.only("y")), WRITE_LABELS)
        assert plan.layout
        train = Zip(
            train.only("x"), planned_store({"y": train.fields["y"]}, train.rows, plan.layout)
        )
    if job.pipeline.data.standardize:
        add("standardize", Features(train.only("x")), Pass((Spread(),)))
    if estimator:
        with _naming("estimator"):
            steps |= estimator.plan(Features(train, (first,)), resources)
    with _naming("rehearsal"):
        steps |= vetting.rehearsal_plans(resources)
    features, lifted = Features(train, (first, *recovering)), []
    for task, layer in zip(job.layers, layers, strict=True):
        name = f"layer {task.index}"
        if correction and task.index == correction.first:
            uncorrected = features
        if learner := task.learner(features.fields["x"]):
            with _naming(name):
                steps[f"{name} weights"] = "", learner.plan(features, resources)
        if task.reads_rows:
            with _naming(name):
                route, plan = task.plan(features, resources)
            steps[name] = route.name if route else "", plan
        if is_tested(asked[task.index]):
            with _naming(name):
                steps[f"{name} noise"] = "", plan_noise(task, features, resources)
        for stage, stage_maps in layer.stages().items():
            features = features.then(*stage_maps)
            if stage == "projected" and layer.projection:
                features = _stored(features, plan)
            if stage == "projected":
                with _naming(name):
                    steps |= task.infinite.steps(layer, features, resources)
        lifted.append(_stores_lifted(job, task.index, features, resources))
        if lifted[-1]:
            features = _stored(features, add(f"{name} write-back", features, WRITE_BACK))
    if correction:
        with _naming("correction"):
            steps["correction"] = correction.plan(uncorrected, layers, resources)
        features = correction.planned_output(uncorrected, layers)
    if job.readout:
        expansion = job.readout.planned_expansion(features.fields["x"])
        features, maps = features.then(*expansion), maps + expansion
        with _naming("readout"):
            chosen = job.readout.plan(features, resources)
        steps["readout"] = chosen.name, chosen.plan
    if test := job.test():
        scores = planned_scores(features.fields["x"], job.labels)
        logistic = job.pipeline.readout.kind == "logistic"
        add("test", Features(test, (*maps, scores)), scoring(job.labels, logistic=logistic))
    return Forecast(steps, tuple(lifted), resources)


def _display(forecast: Forecast) -> Display:
    resources = forecast.resources
    budgets = {
        "memory": resources.memory,
        "worker_memory": resources.worker_memory,
        "device_memory": resources.device_memory,
    }
    pools = [pool for pool, budget in budgets.items() if budget]

    def cells(estimate: Estimate) -> list[str]:
        sizes = [format_bytes(getattr(estimate, name)) for name in (*pools, "disk")]
        counts = [str(estimate.passes), f"{estimate.operations:.2e}"]
        return [*counts, *sizes, f"{estimate.files:,}", format_seconds(estimate.seconds)]

    memory = [pool.replace("_", " ") for pool in pools]
    table = [["step", "route", "lanes", "passes", "operations", *memory, "disk", "files", "time"]]
    for name, (route, plan) in forecast.steps.items():
        table.append([name, route, str(len(plan.lanes)), *cells(plan.estimate)])
    table.append(["total", "", "", *cells(forecast.total)])
    limits = ", ".join(
        f"{name} {format_bytes(budgets[p] or 0)}" for name, p in zip(memory, pools, strict=True)
    )
    unit = "GPU" if resources.device == "cuda" else "core"
    speed = f"{rates.FLOPS[resources.device] / 1e9:,.0f} GFLOP/s a {unit}"
    notes = [
        f"{resources.workers} worker(s) with {resources.threads} thread(s). Budget: {limits}.",
        f"Times assume {speed}. Solvers count their typical passes, refinement its most.",
    ]
    return Display("", table, notes, left=2)


def _stores_lifted(job: Job, index: int, lifted: Features, resources: Resources) -> bool:
    """Whether the wide features are stored, or lifted again from narrow ones in each pass."""
    settings, size = job.layers[index].settings, row_bytes(lifted.fields)
    if not settings.lifts or settings.store != "auto":
        return settings.lifts and settings.store == "lifted"
    if settings.lift in ("hermite", "conv") or lifted.fields["x"].width > _WIDEST_STORED:
        return False
    if job.pipeline.keep_features and settings.rank is None:
        return True  # the layer would otherwise leave no store
    cache = resources.workers * (resources.device_memory or resources.worker_memory or 0)
    cache = cache or resources.memory
    if index == len(job.layers) - 1 or lifted.rows * size < 0.7 * cache:
        return False  # they are computed only once
    again = rates.row_seconds(trace_maps(lifted.maps, lifted.source.fields)[1], resources.device)
    again += lifted.source.near(resources.device).read_cost(lifted.source.chunk_rows).seconds
    return again > 1.25 * size / rates.WRITING  # reading in each pass, and a share of the writing


def _stored(features: Features, plan: Plan) -> Features:
    assert plan.layout
    return Features(planned_store(WRITE_BACK.written(features.fields), features.rows, plan.layout))


@contextmanager
def _naming(step: str) -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        raise error.about(f"The {step} step" if " " not in step else step.capitalize()) from None
