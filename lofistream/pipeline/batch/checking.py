"""Finding on the login node what would otherwise fail after hours in the queue."""

from contextlib import nullcontext
from typing import Any

from lofistream.engine.execution import Execution
from lofistream.naming import digest
from lofistream.pipeline.batch.request import Request
from lofistream.pipeline.drafts import Draft, parse_assignment
from lofistream.pipeline.fitting.planned import forecast
from lofistream.pipeline.job import Job, make_job, open_sources
from lofistream.pipeline.sweeps.grid import read_grid
from lofistream.pipeline.sweeps.points import naming


def check_request(request: Request, draft: Draft) -> list[float]:
    """Plan the run, or each point of the sweep, without reading x. Returns their seconds."""
    typed, resources = dict(map(parse_assignment, request.assignments)), request.resources()
    points: list[tuple[str, dict[str, Any]]] = [("", {})]
    if request.sweep:
        points = list(read_grid(draft.values.get("sweep"), typed, draft.origin).points())
        typed = {key: value for key, value in typed.items() if not key.startswith("sweep.")}
    jobs: dict[str, Job] = {}
    planned: dict[str, float] = {}
    seconds = []
    with Execution(progress=False).runner(start=False) as runner:
        for description, swept in points:
            with naming(description) if description else nullcontext():
                settings = draft.settings(typed, swept)
                # Seeds change no size.
                sizes = digest(settings.model_dump(mode="json", exclude={"seed", "seeds"}))
                if (data := digest(settings.data.model_dump(mode="json"))) not in jobs:
                    sources = open_sources(settings, draft.folder)
                    jobs[data] = make_job(settings, draft.folder, sources, runner, sketch=True)
                if sizes not in planned:
                    job = jobs[data].with_settings(settings)
                    planned[sizes] = forecast(job, resources).total.seconds
            seconds.append(planned[sizes])
    return seconds
