"""The commands. Each imports what it needs only when it runs."""

import atexit
import gc
import json
import logging
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import click

from lofistream.cli import batch, folders, reports, starting
from lofistream.cli.files import ingest, predict
from lofistream.cli.importing import importing
from lofistream.cli.theory import theory
from lofistream.data.places import reaching_stores
from lofistream.engine.stopping import stop_on_signal
from lofistream.errors import ClusterError, InputError, LofiWarning
from lofistream.version import VERSION

Command = Callable[..., None]
Decorated = TypeVar("Decorated", bound=Callable[..., Any])

_ORDER_OF_USE = (
    *("init", "plan", "run", "sweep", "submit", "status", "predict", "report"),
    *("ingest", "generate", "verify", "theory"),
)
_PYTHON_SECONDS = 0.1  # to reach a command, and to end


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self.commands, key=_ORDER_OF_USE.index)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Click's own would cut long lines short."""
        names = self.list_commands(ctx)
        with formatter.section("Commands"):
            formatter.write_dl([(n, self.commands[n].get_short_help_str(200)) for n in names])

    def invoke(self, ctx: click.Context) -> Any:
        """Errors that are the user's to fix get one message and no traceback."""
        logger, handler = logging.getLogger("lofistream"), logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            with warnings.catch_warnings(), stop_on_signal(), reaching_stores():
                warnings.simplefilter("ignore", LofiWarning)  # the summary prints them
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, ClusterError, OSError, MemoryError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, InputError | PermissionError) else 1)
        finally:
            logger.removeHandler(handler)


def _execution_options(command: Decorated) -> Decorated:
    options = {
        "--cluster": (
            "WHERE",
            "local, cuda, a scheduler's address or file, or a site file. [default: threads]",
        ),
        "--device": (
            "KIND",
            "cuda or cpu. [default: cpu, or the GPU workers of a cluster that has them]",
        ),
        "--memory": (
            "SIZE",
            "Budget of a whole local run, or of each worker of a cluster, as 2GB.",
        ),
        "--device-memory": ("SIZE", "Budget of each GPU."),
        "--scratch": ("DIR", "Folder for features that are not kept. All workers must see it."),
        "--interface": ("NAME", "Network interface of workers that we start. [default: loopback]"),
        "--protocol": ("NAME", "tls, or ucx for --cluster cuda. [default: tls]"),
    }
    defaults = {"--device": "auto", "--protocol": "tls"}
    for name, (metavar, text) in reversed(options.items()):
        command = click.option(name, metavar=metavar, default=defaults.get(name), help=text)(
            command
        )
    return command


def _set_option(example: str) -> Callable[[Command], Command]:
    text = f"Override a setting, as {example}. Lists count from 0; no value unsets."
    return click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help=text)


def _pipeline_options(command: Command) -> Command:
    command = _set_option("layers.1.rank=10")(command)
    return click.argument("pipeline", metavar="PIPELINE.toml")(command)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="lofistream")
def main() -> None:
    """Neural Low-Degree Filtering, out of core, on threads or a Dask cluster."""
    # Otherwise Python's last collections walk every library's objects: a sixth of a small job.
    atexit.register(gc.freeze)


main.add_command(folders.status)
main.add_command(folders.verify)
main.add_command(batch.submit)
main.add_command(theory)
main.add_command(starting.init)


@main.command()
@_pipeline_options
@click.option("--out", required=True, metavar="DIR", help="Folder for the model and result.json.")
@_execution_options
def run(pipeline: str, assignments: tuple[str, ...], out: str, **where: Any) -> None:
    """Fit and evaluate a pipeline. Run again, it resumes."""
    with importing():
        from lofistream.cli.summaries import summarize_result
        from lofistream.pipeline.drafts import parse_assignment
        from lofistream.pipeline.run import run as fit

    report = reports.asked_report(pipeline, typed := dict(map(parse_assignment, assignments)))
    model = fit(pipeline, out, set=typed, **where)
    click.echo(summarize_result(model.result, out))
    for text in model.result["warnings"]:
        click.echo(f"Warning: {text}", err=True)
    if report is not None:
        reports.write_report(out, report | where)


@main.command()
@_pipeline_options
@click.option("--out", metavar="DIR", help="Ignored, so that a run's own options can be given.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, in bytes and seconds.")
@_execution_options
def plan(
    pipeline: str, assignments: tuple[str, ...], out: str, as_json: bool, **where: Any
) -> None:
    """Show a run's passes, memory, disk and time, without reading x."""
    started = time.monotonic()
    with importing():
        from lofistream.pipeline.drafts import parse_assignment, read_pipeline
        from lofistream.pipeline.run import plan as planned
        from lofistream.pipeline.sweeps.grid import asks_for_sweep, without_sweep

    starting_up = _PYTHON_SECONDS + time.monotonic() - started  # which a run does too
    draft, typed = read_pipeline(pipeline), dict(map(parse_assignment, assignments))
    forecast = planned(pipeline, set=without_sweep(typed), **where).after(starting_up)
    click.echo(json.dumps(forecast.as_json(), indent=2) if as_json else repr(forecast))
    if asks_for_sweep(draft.values, typed) and not as_json:
        from lofistream.pipeline.sweeps.schedule import describe_sweep_plan

        click.echo(describe_sweep_plan(draft, typed, forecast))


@main.command()
@_pipeline_options
@click.option("--out", required=True, metavar="DIR", help="Folder for the points and results.")
@click.option("--part", metavar="I/N", help="Run only the I-th of N parts, beside the others.")
@_execution_options
def sweep(
    pipeline: str, assignments: tuple[str, ...], out: str, part: str | None, **where: Any
) -> None:
    """Run every point of a pipeline's [sweep]. Run again, it resumes."""
    with importing():
        from lofistream.cli.summaries import summarize_sweep
        from lofistream.pipeline.drafts import parse_assignment
        from lofistream.pipeline.sweeps import running

    report = reports.asked_report(pipeline, typed := dict(map(parse_assignment, assignments)))
    if part is None:
        click.echo(summarize_sweep(running.sweep(pipeline, out, set=typed, **where), out))
    elif (results := running.sweep_part(pipeline, out, part, set=typed, **where)) is not None:
        click.echo(summarize_sweep(results, out))
    else:
        click.echo(f"Part {part} is done. The last part to end writes the results to {out}")
        return
    if report is not None:
        reports.write_report(out, report | where)


@main.command()
@click.argument("recipe", metavar="RECIPE.toml")
@click.argument("store")
@_set_option("dimension=128")
@click.option("--seed", default=0, help="Of the teacher and the rows, as in a pipeline.")
@click.option("--test-rows", type=int, metavar="N", help="Write N test rows instead.")
@_execution_options
def generate(recipe: str, store: str, assignments: tuple[str, ...], **options: Any) -> None:
    """Write a recipe's rows, and their truth, to a data set."""
    with importing():
        from lofistream.pipeline.drafts import parse_assignment
        from lofistream.pipeline.generate import generate as write

    source = write(recipe, store, set=dict(map(parse_assignment, assignments)), **options)
    shape = "x".join(map(str, source.fields["x"].shape))
    click.echo(f"Wrote {source.rows:,} {source.draw.role} rows of {shape} values to {store}.")


main.add_command(_execution_options(ingest))
main.add_command(_execution_options(predict))
main.add_command(_execution_options(reports.report))
