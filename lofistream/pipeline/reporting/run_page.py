"""The sections of a run's report."""

from typing import Any

import numpy as np

from lofistream.diagnostics.pictures import is_image
from lofistream.display import Display
from lofistream.errors import format_bytes, some_of
from lofistream.multiindex.model import RecoveredModel
from lofistream.pipeline.figures import usage
from lofistream.pipeline.figures.images import leading_features
from lofistream.pipeline.figures.spectra import significant_text
from lofistream.pipeline.folders.folder import RUN_AGAIN
from lofistream.pipeline.folders.status import status
from lofistream.pipeline.reporting import comparing, run_plots, tables
from lofistream.pipeline.reporting.page import Page, Section
from lofistream.pipeline.reporting.run import ReportedRun

_MOST_LAYERS = 12  # that are plotted


def run_page(run: ReportedRun) -> Page:
    result, steps = run.result, run.steps
    sections = [
        comparing.scores_section(run),
        *model_sections(run),
        usage_section(steps),
        _settings(run),
    ]
    warnings = [*unfinished(run), *result.get("warnings", ()), *run.doubts]
    return Page(run.folder.path.name, _summary(result), _head(result, steps), warnings, sections)


def model_sections(run: ReportedRun) -> list[Section]:
    """What was found, whether the run is alone or a sweep's point."""
    layers = run_plots.filter_layers(run)[:_MOST_LAYERS]
    sections = [_estimator(run), _spectra(run, layers), _emergence(run, layers), _decay(run)]
    return [*sections, _inputs(run), comparing.alignment_section(run)]


def unfinished(run: ReportedRun) -> list[str]:
    if run.result:
        return []
    if (run.folder.path / "result.json").exists():
        return [f"result.json is damaged, or was edited. {RUN_AGAIN}"]
    facts = "; ".join(f"{name}: {text}" for name, text in status(run.folder.path).items())
    return [f"The run has not finished, so this page covers only the stages that have ({facts})."]


def usage_section(steps: list[usage.Step], *, memory: bool = True) -> Section:
    section = Section("Time and memory", "What each step took, beside what its plan expected.")
    if steps:
        section.draw(usage.time_plot, steps)
        if memory:
            section.draw(usage.memory_plot, steps)
            section.remarks.append(
                "Memory is the resident size of the run's process and its children, as the plan "
                "counts it. Workers on other machines, and GPUs, are not measured."
            )
        section.folded.append(tables.usage_table(steps))
    return section


def _summary(result: dict[str, Any]) -> str:
    if not result:
        return "An unfinished run."
    text = result["task"].capitalize()
    if labels := result.get("labels"):
        text += f" of {some_of(labels)}"
    if positive := result["settings"]["data"].get("positive"):
        text += f": {some_of(map(str, positive), 8)} against the rest"
    elif result["classes"]:
        text += f" into {some_of(map(str, result['classes']), 10)}"
    return f"{text}."


def _head(result: dict[str, Any], steps: list[usage.Step]) -> dict[str, str]:
    test, train = result.get("test", {}), result.get("train", {})
    seconds, memory = np.nan_to_num([(0, 0), *((s.seconds, s.memory) for s in steps)]).T
    figures = {
        "Test error": (test.get("error"), "{:.2%}".format),
        "Test MSE / Var y": (test.get("mse"), "{:.3g}".format),
        "Overlap": (result.get("estimator", {}).get("overlap"), "{:.3f}".format),
        "Training rows": (train.get("rows"), "{:,}".format),
        "Time": (seconds.sum() or result.get("seconds"), usage.seconds_text),
        "Peak memory": (memory.max() or None, format_bytes),
    }
    return {name: text(value) for name, (value, text) in figures.items() if value is not None}


def _estimator(run: ReportedRun) -> Section:
    section = Section("Estimator", "The multi-index estimator, beside the limit for large d.")
    if facts := run.result.get("estimator"):
        section.tables.append(tables.estimator_table(run.result))
        if run_plots.has_trajectory(run):
            section.draw(run_plots.trajectory, run)
        if facts.get("eigenvalues"):
            section.draw(run_plots.eigenvalues, run, None)
    return section


def _spectra(run: ReportedRun, layers: list[int]) -> Section:
    section = Section(
        "Spectra",
        "A filter keeps the eigenvectors of C = Ê[y z zᵀ] with the largest |λ|. Noise reaches as "
        "far as the edge. The best rank for prediction is often above the significant count.",
    )
    if not layers:
        return section
    section.attempt(run.significance)
    section.tables.append(_filters_table(run))
    for index in layers:
        section.draw(run_plots.eigenvalues, run, index)
    for index in layers:
        for rows in (*run.settings.spectra, None):
            section.draw(run_plots.spectrum, run, index, rows)
    for index in layers:
        if "rank_losses" in run.layers[index]:
            section.draw(run_plots.rank_choice, run, index)
    if len(run_plots.filter_layers(run)) > len(layers):
        section.remarks.append(f"Only the first {len(layers)} filters are plotted.")
    settings = (run.result or run.run).get("settings", {"layers": []})["layers"]
    if not all(each["center"] for index, each in enumerate(settings) if index in layers):
        section.remarks.append(
            "The labels are not centred, so the eigenvalues have a part that comes from their "
            "mean. The test leaves that out, and stops at the first direction that fails."
        )
    if "correction" in run.result:
        section.remarks.append("These, and all that follows, are from before the correction.")
    return section


def _filters_table(run: ReportedRun) -> Display:
    table = [
        ["layer", "rank used", "significant", "noise edge", "leading λ", "passes", "converged"]
    ]
    notes: dict[str, list[str]] = {}
    for index in run_plots.filter_layers(run):
        facts = run.layers[index]
        count, edge = str(facts.get("significant", tables.NONE)), facts.get("noise_edge")
        if tested := run_plots.significance(run, index):
            count, edge = significant_text(tested), tested.edge
            notes.setdefault(tested.note, []).append(str(index))
        rank = f"{facts['rank']:,}" + f" + {facts['linear']} linear" * bool(facts["linear"])
        sizes = [tables.NONE if edge is None else f"{edge:.3g}", f"{facts['eigenvalues'][0]:+.3g}"]
        solve = [str(facts["passes"]), "yes" if facts["converged"] else "NO"]
        table.append([str(index), rank, count, *sizes, *solve])
    return Display("Filters", table, [f"Layer {some_of(i)}: {n}" for n, i in notes.items() if n])


def _emergence(run: ReportedRun, layers: list[int]) -> Section:
    section = Section(
        "Emergence",
        "A direction has emerged once a fit's squared overlap with its limit reaches ½. The "
        "published rule gives only an order of magnitude, and for weak directions comes early.",
    )
    for index in layers:
        section.draw(run_plots.needed_rows, run, index)
        if run.settings.emergence:
            section.draw(run_plots.overlap, run, index)
    if section.cards and not run.settings.emergence:
        section.remarks.append("Add --emergence to measure these by refitting on subsets.")
    return section


def _decay(run: ReportedRun) -> Section:
    section = Section(
        "Decay",
        "How much of the label a random polynomial of each degree explains. Where that falls "
        "fast, a filter of the second order misses little.",
    )
    if run.layers:
        section.draw(run_plots.decay, run)
    return section


def _inputs(run: ReportedRun) -> Section:
    section = Section("Features", "What the model reads in its input.")
    if not (run.stages and (model := section.attempt(lambda: run.model))):
        return section
    image, names = is_image(model.intake.shape), model.intake.schema.features
    filtering = [index for index, layer in enumerate(model.layers) if layer.filter]
    dense = [index for index in filtering if model.layers[index].after_filter is None]
    recovered = isinstance(model, RecoveredModel) and model.recovery.basis is not None
    direct = recovered or (dense[:1] == [0] and not isinstance(model, RecoveredModel))
    if image:
        section.draw(run_plots.filters, run)
        if filtering != dense:
            section.draw(run_plots.activation_maps, run)
    if direct and (image or names):
        section.draw(run_plots.directions, run)
        if names and (table := section.attempt(_names_table, run)):
            section.folded.append(table)
    if (image or (names and dense != [0])) and dense and filtering == dense:
        section.draw(run_plots.importance, run)
    return section


def _names_table(run: ReportedRun) -> Display:
    (vectors, titles), names = run_plots.input_directions(run), run_plots.feature_names(run)
    rows = [[names[i], *(f"{v:+.3f}" for v in vectors[i])] for i in leading_features(vectors)]
    return Display("The top features, with their whole names", [["feature", *titles], *rows])


def _settings(run: ReportedRun) -> Section:
    section = Section("Settings")
    if settings := run.result.get("settings") or run.run.get("settings"):
        chosen, every = tables.settings_tables(settings)
        section.tables.append(chosen)
        section.folded.append(every)
    section.remarks += run.result.get("notes", ())
    return section
