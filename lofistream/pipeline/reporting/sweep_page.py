"""A sweep's folder, and the sections of its report."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from lofistream.display import Display
from lofistream.errors import InputError
from lofistream.pipeline.figures import usage
from lofistream.pipeline.folders.status import status
from lofistream.pipeline.reporting import comparing, run_page, tables
from lofistream.pipeline.reporting.page import Page, Section
from lofistream.pipeline.reporting.sweep import ReportedSweep
from lofistream.pipeline.sweeps.quantities import default_quantities, quantity_text, quantity_title

_MOST_CURVES, _MOST_LISTED = 24, 300


def sweep_page(sweep: ReportedSweep) -> Page:
    results, total = sweep.point_results, len(sweep.points)
    done = sum(map(bool, results.values()))
    figures, detail = {"Points": f"{done:,} of {total:,}"}, []
    warnings = _warnings(sweep, done)
    curves = Section("Results", "Where seeds repeat a point: their mean, and its standard error.")
    if curves.attempt(lambda: sweep.results is not None):
        _draw_results(curves, sweep)
        if name := sweep.score:
            figures[f"Lowest {quantity_title(name)}"] = quantity_text(name, sweep.best_score)
        detail = _detail(sweep)
        warnings += sweep.point(sweep.best).doubts
    steps = sweep.steps
    if seconds := np.nansum([step.seconds for step in steps]):
        figures["Time of all points"] = usage.seconds_text(seconds)
    times = run_page.usage_section(steps, memory=False)
    times.summary += " Each is summed over the points, which may have run side by side."
    sections = [curves, *detail, times, _settings(sweep)]
    return Page(sweep.folder.path.name, _summary(sweep), figures, warnings, sections)


def _summary(sweep: ReportedSweep) -> str:
    try:
        axes = " × ".join(f"{axis.name} ({len(axis.labels):,})" for axis in sweep.grid.axes)
    except InputError:
        return "A sweep."
    return f"A sweep over {axes}."


def _warnings(sweep: ReportedSweep, done: int) -> list[str]:
    results, texts = sweep.point_results, []
    if done < len(sweep.points):
        state = status(sweep.folder.path)["state"]
        texts.append(f"Only {done:,} of {len(sweep.points):,} points have a result. State: {state}")
    seen = Counter(text for result in results.values() for text in result.get("warnings", ()))
    for text, count in seen.most_common(5):
        first = next(point for point, r in results.items() if text in r.get("warnings", ()))
        texts.append(f"At {first}{f' and {count - 1:,} more' * (count > 1)}: {text}")
    return texts + [f"results.csv has {len(seen) - 5:,} more warnings."] * (len(seen) > 5)


def _draw_results(section: Section, sweep: ReportedSweep) -> None:
    results = sweep.results
    if sweep.has_heat_map:
        section.draw(sweep.heat_map)
    if sweep.settings.baselines:
        section.draw(sweep.baselines)
    quantities = list(sweep.grid.plot.y or default_quantities(results))
    if not sweep.grid.plot.y and (history := "estimator.history.overlap") in results:
        quantities.append(history)
    wanted = [(name, panel) for name in quantities for panel in sweep.roles.panels]
    # A quantity that some cases lack is nothing to explain.
    wanted = [(n, p) for n, p in wanted if n not in results or results[n].sel(p).notnull().any()]
    for name, panel in wanted[:_MOST_CURVES]:
        section.draw(sweep.curve, name, panel)
    if len(wanted) > _MOST_CURVES:
        section.remarks.append(f"plot.png has {len(wanted) - _MOST_CURVES} more panels.")
    section.folded.append(_points_table(sweep, quantities))


def _points_table(sweep: ReportedSweep, quantities: list[str]) -> Display:
    results = sweep.results
    dims = results["converged"].dims
    names = [n for n in dict.fromkeys([*quantities, "seconds"]) if n in results]
    columns = {n: results[n].values.ravel() for n in names if results[n].dims == dims}
    table = [["point", "folder", *map(quantity_title, columns), "converged"]]
    for index, (point, name) in enumerate([*sweep.points.items()][:_MOST_LISTED]):
        numbers = (
            quantity_text(n, each[index]) if np.isfinite(each[index]) else tables.NONE
            for n, each in columns.items()
        )
        converged = "yes" if results["converged"].values.flat[index] else "NO"
        table.append([point, f"points/{name}", *numbers, converged])
    more = [f"The first {_MOST_LISTED} points; results.csv has them all."]
    return Display("Every point", table, more * (len(sweep.points) > _MOST_LISTED), left=2)


def _detail(sweep: ReportedSweep) -> list[Section]:
    run = sweep.point(sweep.best)
    choice = f"whose mean {quantity_title(sweep.criterion)} is best"
    head = Section(
        "One point",
        f"The sections from here to the times are of {sweep.best}, {choice}. Choosing a point by "
        "a number flatters that number. Any point's folder has a report of its own.",
    )
    head.tables += comparing.own_scores(run)
    return [head, *run_page.model_sections(run)]


def _settings(sweep: ReportedSweep) -> Section:
    section = Section("Settings")
    if every := [result["settings"] for result in sweep.point_results.values() if result]:
        flat = [dict(tables.flattened(settings)) for settings in every]
        seen: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in (item for each in flat for item in each.items()):
            seen[key][repr(value)] = value
        varied = {key: [*values.values()] for key, values in seen.items() if len(values) > 1}
        chosen = tables.settings_tables(every[0])[0].table
        common = [row for row in chosen[1:] if all(row[0] in each for each in flat)]
        shared = [chosen[0], *(row for row in common if row[0] not in varied)]
        section.tables.append(Display("The same at every point", shared, left=2))
        section.tables += [tables.key_table("Varied", varied)] * bool(varied)
    return section
