"""A run's folder, and what a report computes from its rows. Each result is kept in report/."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from lofistream.arrays.tile import row_bytes
from lofistream.data.places import entries, remove
from lofistream.data.source import Source
from lofistream.data.stores import finished_mark
from lofistream.diagnostics import pictures
from lofistream.diagnostics.emerging.refits import measure_emergence
from lofistream.diagnostics.findings import Findings
from lofistream.diagnostics.samples import gathered, room, some_rows
from lofistream.diagnostics.spectra import layer_spectrum
from lofistream.diagnostics.subject import Subject
from lofistream.diagnostics.survey import Survey, survey
from lofistream.engine.passes import Features
from lofistream.engine.snapshots import load_snapshot, save_snapshot
from lofistream.errors import InputError
from lofistream.lofi.labelling import fit_contrasts
from lofistream.lofi.layers.significance import Significance
from lofistream.lofi.models.model import Model
from lofistream.naming import digest
from lofistream.pipeline.figures.usage import Step, steps_of
from lofistream.pipeline.fitting.results import describe_layer
from lofistream.pipeline.folders.folder import RunFolder
from lofistream.pipeline.folders.loading import stored_model
from lofistream.pipeline.folders.stages import stage_names
from lofistream.pipeline.job import Job
from lofistream.pipeline.reporting.settings import TWIN_TABLES, ReportSettings
from lofistream.pipeline.studies.baselines import Comparison
from lofistream.pipeline.studies.opened import Common, Opened
from lofistream.pipeline.studies.significance import layer_significance

# The survey gets a share of the fit's planned time, less what drawing takes.
_SURVEY_SHARE, _DRAWING_SECONDS, _LEAST_SECONDS = 0.35, 0.5, 0.3
_IMPORTANCE_ROWS, _PATCH_ROWS = 128, 20_000
_MOST_HELD_BYTES = 2**29
_KEPT = re.compile(r"\w+-[0-9a-f]{16}-(?P<fitted>[0-9a-f]{16})")


@dataclass(frozen=True)
class _HeldJob(Job):
    held: Source = field(kw_only=True)

    def train(self) -> Source:
        return self.held


class ReportedRun:
    """`open_rows` is called only once rows must be read, so kept results start no cluster."""

    def __init__(
        self,
        folder: RunFolder,
        settings: ReportSettings,
        common: Common,
        open_rows: Callable[[Model], Opened],
    ) -> None:
        self.folder, self.settings = folder, settings
        self.result, self.run = folder.read("result.json"), folder.read("run.json")
        self.doubts: list[str] = []
        self.held = ExitStack()  # rows in memory, until it is closed
        self._open_rows, self._allow_code, self._seed = open_rows, common.allow_code, common.seed
        self._known: dict[str, Any] = {}

    @property
    def steps(self) -> list[Step]:
        return steps_of([self.run])

    @cached_property
    def stages(self) -> list[str]:
        """Those of the forward fit that are finished. Correction leaves no eigenvectors."""
        names = self.result.get("stages") or stage_names(self.run.get("inputs", {}))
        forward = [name for name in names if not name.startswith(("correction", "readout"))]
        if self.result:
            return forward
        return list(takewhile(lambda name: finished_mark(self.folder.record(name)), forward))

    @property
    def model(self) -> Model:
        def load() -> Model:
            if not self.stages:
                raise InputError("No stage of the run has finished yet.")
            model = stored_model(self.folder, self.stages, allow_code=self._allow_code)
            model.result.update(self.result or {"settings": self.run.get("settings")})
            return model

        return self._once("model", load)

    @cached_property
    def layers(self) -> list[dict[str, Any]]:
        """What result.json says of each finished layer, or will say."""
        if self.result:
            return self.result["layers"]
        try:
            return list(map(describe_layer, self.model.layers))
        except InputError:
            return []

    def survey(self) -> Survey:
        """Spectra, predicted emergence and decay, which share their passes."""
        planned = sum(step["estimate"]["seconds"] for step in self.run.get("plan", {}).values())
        budget = max(_SURVEY_SHARE * planned - _DRAWING_SECONDS, _LEAST_SECONDS)
        seconds = None if self.settings.all_rows else budget
        return self._kept(
            "survey", lambda given: survey(self._subject(given), seconds, given.job.test()), seconds
        )

    def significance(self) -> list[Significance | None]:
        quick = not self.settings.all_rows

        def test(given: Opened) -> list[Significance | None]:
            return layer_significance(self._at_hand(given), self.model, given.runner, quick=quick)

        return self._kept("significance", test, quick)

    def spectrum(self, layer: int, rows: int) -> Findings:
        name = f"spectrum{layer}of{rows}"
        return self._kept(
            name, lambda given: layer_spectrum(self._subject(given), layer, rows=rows)
        )

    def refits(self, layer: int) -> Findings:
        def measure(given: Opened) -> Findings:
            return given.examine(measure_emergence, given.subject(), layer=layer)

        return self._kept(f"refits{layer}", measure)

    def filters(self) -> pictures.PatchFilters:
        def find(given: Opened) -> pictures.PatchFilters:
            job, runner = self._at_hand(given), given.runner
            train = self._some(job.train(), _PATCH_ROWS)
            pairs = zip(job.layers, self.model.layers, strict=True)
            if first := next((task.like(layer) for task, layer in pairs if layer.filter), None):
                weighing = first.weighing(Features(train), runner)
            else:
                weighing = fit_contrasts(train, job.labels, "raw", True, runner)
            return pictures.patch_filters(self.model, train, weighing, runner)

        return self._kept("filters", find, self.settings.all_rows)

    def activations(self) -> pictures.ActivationMaps:
        def find(given: Opened) -> pictures.ActivationMaps:
            rows = given.job.sources.get("test", given.job.sources["train"])
            return pictures.activation_maps(self.model, rows, given.runner, feature)

        return self._kept("activations", find, feature := self.settings.feature)

    def importance(self) -> pictures.Importance:
        def find(given: Opened) -> pictures.Importance:
            rows = self._some(self._at_hand(given).train(), _IMPORTANCE_ROWS)
            return pictures.input_importance(self.model, rows, given.runner)

        return self._kept("importance", find, self.settings.all_rows)

    def baseline(self, method: str) -> Findings:
        own = {name: getattr(self.settings, name) for name in TWIN_TABLES.values()}

        def compare(given: Opened) -> Findings:
            # It stays after a failure, so that the next report resumes its work.
            work = self.folder.path / "report" / "baselines"
            found = Comparison(given.job, given.runner, work, self.folder, **own).table([method])
            remove(work)
            if np.isnan(found["mse"].item()):  # not to be kept: more memory may cure it
                raise InputError(f"{method}: {found['note'].item()}")
            return found

        asked = self.result["stages"], own.get(TWIN_TABLES.get(method, ""))
        return self._kept(f"baseline_{_word(method)}", compare, *asked)

    def alignment(self, method: str) -> Findings:
        def follow(given: Opened) -> Findings:
            from lofistream.pipeline.studies.training import align_twin

            return align_twin(given, method, own)

        own = getattr(self.settings, TWIN_TABLES[method])
        return self._kept(f"alignment_{_word(method)}", follow, own)

    def _subject(self, given: Opened) -> Subject:
        return replace(given.subject(), source=self._at_hand(given).train())

    def _some(self, rows: Source, most: int) -> Source:
        return rows if self.settings.all_rows else some_rows(rows, most, self._seed)

    def _opened(self) -> Opened:
        given = self._open_rows(self.model)
        self.doubts += given.job.doubts
        return given

    def _at_hand(self, given: Opened) -> Job:
        """With its rows in memory if they are few: many short passes would each read them all."""

        def hold() -> Job:
            job, train, runner = given.job, given.job.train(), given.runner
            small = train.rows * row_bytes(train.fields) <= min(room(runner), _MOST_HELD_BYTES)
            if not (small and runner.resources.in_process):
                return job
            rows = self.held.enter_context(gathered(Features(train), runner))
            return _HeldJob(**{f.name: getattr(job, f.name) for f in fields(Job)}, held=rows)

        return self._once("rows", hold)

    def _kept(self, name: str, compute: Callable[[Opened], Any], *asked: Any) -> Any:
        """Under a name that changes with the model's bits, the test rows and what is `asked`."""

        def recall() -> Any:
            last = [finished_mark(self.folder.record(stage)) for stage in self.stages[-1:]]
            fitted = digest([mark.get("content") for mark in last], self.run.get("test"))
            place = self.folder.path / "report" / f"{name}-{digest(self._seed, asked)}-{fitted}"
            if (value := load_snapshot(place)) is not None:
                return value
            value = compute(self._once("opened", self._opened))
            # Made without the test rows, it would outlast their return.
            if not self.doubts:
                with suppress(OSError):  # a folder that can only be read
                    for stale in entries(place.parent):
                        if (ours := _KEPT.fullmatch(stale.name)) and ours["fitted"] != fitted:
                            remove(stale)
                    save_snapshot(place, value)
            return value

        return self._once(name, recall)

    def _once(self, name: str, compute: Callable[[], Any]) -> Any:
        """A refusal is remembered too."""
        if name not in self._known:
            try:
                self._known[name] = compute()
            except InputError as error:
                self._known[name] = error
        if isinstance(known := self._known[name], InputError):
            raise known
        return known


def _word(method: str) -> str:
    return "".join(filter(str.isalpha, method))
