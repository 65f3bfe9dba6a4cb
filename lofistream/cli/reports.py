"""The command that writes a report."""

import gc
from typing import Any

import click

_YOUNG_OBJECTS = 100_000


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--out", metavar="FILE.html", help="The page. [default: DIR/report.html]")
@click.option("--baselines", is_flag=True, help="Train ridge, random features and GD beside it.")
@click.option("--emergence", is_flag=True, help="Measure overlap against n, by refitting.")
@click.option("--alignment", is_flag=True, help="Follow the features of twins trained by GD.")
@click.option("--all-rows", is_flag=True, help="Use no subsets, however long that takes.")
@click.option(
    "--spectrum",
    "spectra",
    type=int,
    multiple=True,
    metavar="N",
    help="Also draw each spectrum on N rows. Can be repeated.",
)
@click.option("--feature", type=int, metavar="J", help="The channel that activation maps show.")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Any key of a pipeline's [report], as sgd.steps=300.",
)
@click.option("--allow-code", is_flag=True, help="Import the run's own functions.")
def report(folder: str, assignments: tuple[str, ...], **options: Any) -> None:
    """Write one HTML page on a run or a sweep."""
    from lofistream.pipeline.drafts import parse_assignment
    from lofistream.pipeline.reporting.settings import report_table

    typed = {f"report.{key}": value for key, value in map(parse_assignment, assignments)}
    write_report(folder, options | (report_table({}, typed, "--set") or {}))


def write_report(folder: str, options: dict[str, Any]) -> None:
    # Imports and plots make many objects that stay, and each collection would walk them all.
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        from lofistream.pipeline.reporting.writing import write

        path, absent = write(folder, **options)
    finally:
        gc.set_threshold(*thresholds)
    for reason in absent:
        click.echo(f"Not shown: {reason}", err=True)
    click.echo(f"Wrote {path}")


def asked_report(pipeline: str, typed: dict[str, Any]) -> dict[str, Any] | None:
    """The options of a pipeline's [report] table, checked before anything is fitted."""
    from lofistream.pipeline.drafts import read_pipeline
    from lofistream.pipeline.reporting.settings import report_table

    table = report_table(read_pipeline(pipeline).values, typed, pipeline)
    return None if table is None else {**table, "allow_code": True}
