"""The one way from a user's model or run folder, data and keywords to rows and a runner."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from lofistream.data.labels import Encoded
from lofistream.data.places import is_url, reaching_stores, remove, remove_if_empty
from lofistream.data.source import Source
from lofistream.data.trees import content_digest
from lofistream.diagnostics.subject import Subject
from lofistream.engine.execution import Execution
from lofistream.engine.runner import Runner
from lofistream.errors import InputError, suggest
from lofistream.lofi.labelling import check_test_labels
from lofistream.lofi.models.model import Model
from lofistream.naming import digest
from lofistream.pipeline.folders.folder import CHECKPOINTS, RunFolder, existing_folder
from lofistream.pipeline.folders.loading import load
from lofistream.pipeline.job import Job
from lofistream.pipeline.studies.given_job import labelled_rows, model_job
from lofistream.pipeline.studies.reopened_job import code_folder, reopen_job
from lofistream.settings import Natural, Settings

Result = TypeVar("Result")

_WHERE = [field.name for field in fields(Execution)]


class Common(Settings):
    """The keywords of every diagnostic, apart from those of `Execution`."""

    seed: Natural = 0
    """Of the subsets of rows, the probes and the null labels."""
    allow_code: bool = False
    """Import a run's own `"module:function"` code, which runs it."""


def apart(options: Mapping[str, Any], own: Iterable[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that are a call's `own`, and those that every call has."""
    known = [*(own := list(own)), *Common.model_fields, *_WHERE]
    for key in options.keys() - set(known):
        raise InputError(f"There is no keyword {key!r}. {suggest(key, known)}")
    asked = {key: value for key, value in options.items() if key in own}
    return asked, {key: value for key, value in options.items() if key not in asked}


def parse_options(options: Mapping[str, Any]) -> tuple[Common, Execution]:
    common, where = apart(options, Common.model_fields)
    return Common.parse(common, ""), Execution(**where)


@dataclass(frozen=True)
class Opened:
    model: Model
    folder: RunFolder | None  # if that is what was given
    data: Source | None  # any rows that were given, with their labels as stored
    common: Common
    execution: Execution
    runner: Runner

    @cached_property
    def job(self) -> Job:
        """The run's own; or the one that the model would have had on the given rows."""
        allowed = self.common.allow_code
        if self.data:
            sources, home = {"train": self.data}, self._code_folder or Path()
            return model_job(self.model, sources, self.runner, home=home, allow_code=allowed)
        assert self.folder
        job = reopen_job(self.folder, self.runner, allow_code=allowed)
        return replace(job, layers=job.layers[: len(self.model.layers)])  # of an unfinished run

    def subject(self, own: Literal["train", "test"] = "train") -> Subject:
        """Without given rows, the run's `own`; its training rows if it has no others."""
        unseen: Source | None = None
        if self.data:
            unseen = Encoded(self._checked(self.data), self.model.intake.labels)
        elif own == "test":
            unseen = self.job.unseen()
        source = unseen or self.job.train()
        how = (self._code_folder, self.common.seed)
        return Subject(self.model, source, self.runner, not unseen, *how)

    def rows(self, data: Any) -> Source:
        """Further rows that a call was given, with their labels as stored."""
        return self._checked(labelled_rows(self.model, data, self.execution))

    def resumed(
        self,
        work: Callable[[Runner], Result],
        source: Source,
        *asked: Any,
        home: Path | None = None,
    ) -> Result:
        """`work` on the rows of `source`, with checkpoints in `home`, or else in a run's folder
        that can be written to. `asked` is all else that its result depends on."""
        if not home and self.folder and not is_url(path := self.folder.path):
            home = path if os.access(path, os.W_OK) else None
        if not home:
            return self.runner.drive(work)
        maps = content_digest(self.model.maps_before(len(self.model.layers)))
        name = digest(maps, source.fingerprint(), repr((self.common.seed, asked)))
        saved = home / CHECKPOINTS / f"call-{name}"
        result = self.runner.drive(partial(_staged, work, saved))
        remove(saved)
        remove_if_empty(saved.parent)
        return result

    def examine(self, find: Callable[..., Result], subject: Subject, **asked: Any) -> Result:
        """find(subject, **asked), resumed."""
        sent = replace(subject, runner=None)  # type: ignore[arg-type]  # a driver has its own

        def work(runner: Runner) -> Result:
            return find(replace(sent, runner=runner), **asked)

        return self.resumed(work, subject.source, find.__name__, asked)

    @property
    def _code_folder(self) -> Path | None:
        if not self.common.allow_code:
            return None
        return code_folder(self.folder) if self.folder else Path()

    def _checked(self, source: Source) -> Source:
        check_test_labels(source, self.model.intake.labels, self.runner)
        return source


@contextmanager
def opened(model: Any, data: Any, options: dict[str, Any]) -> Iterator[Opened]:
    (common, execution), folder = parse_options(options), None
    with reaching_stores():
        if isinstance(model, str | os.PathLike):
            folder = existing_folder(os.fspath(model))
            model = load(folder.path, allow_code=common.allow_code)
        elif not isinstance(model := getattr(model, "model_", model), Model):
            raise InputError(
                f"Give a fitted model or a run's folder first, not {type(model).__name__}."
            )
        if data is None and not folder:
            raise InputError("Give the labelled rows too, or a run's folder in place of its model.")
        given = None if data is None else labelled_rows(model, data, execution)
        with execution.runner(given.device if given else "cpu") as runner:
            yield Opened(model, folder, given, common, execution, runner)


def _staged(work: Callable[[Runner], Result], saved: Path, runner: Runner) -> Result:
    with runner.checkpoints.stage(saved):
        return work(runner)
