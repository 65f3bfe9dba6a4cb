"""The command that submits batch jobs."""

from typing import Any

import click


@click.command()
@click.argument("pipeline", metavar="PIPELINE.toml")
@click.option("--site", required=True, metavar="SITE.toml", help="The cluster; see deploy/.")
@click.option("--out", required=True, metavar="DIR", help="Folder for the results, script and log.")
@click.option("--dry-run", is_flag=True, help="Check everything, print the script, and stop.")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a setting of the pipeline, as layers.1.rank=10.",
)
@click.option(
    "--sweep/--no-sweep",
    default=None,
    help="Run every point of [sweep]. [default: if the pipeline has one]",
)
@click.option(
    "--array",
    "tasks",
    type=click.IntRange(min=1),
    metavar="N",
    help="Divide the sweep between N jobs of one node each.",
)
@click.option("--scratch", metavar="DIR", help="Folder for features, which all nodes must see.")
@click.option("--memory", metavar="SIZE", help="As for run. [default: from the site's memory]")
@click.option("--device-memory", metavar="SIZE", help="Budget of each GPU.")
def submit(pipeline: str, site: str, out: str, dry_run: bool, **options: Any) -> None:
    """Run a pipeline or a sweep as a batch job.

    It is planned first, and the job requeues itself until it is done.
    """
    from lofistream.engine.sites.schedulers import SCHEDULERS
    from lofistream.engine.sites.shell import quote
    from lofistream.errors import format_seconds
    from lofistream.pipeline.batch.submitting import prepare

    submission = prepare(pipeline, site, out, **options)
    request = submission.request
    limit, most = request.site.time, request.site.requeues
    click.echo(
        f"The {'sweep' if request.sweep else 'run'} is planned for "
        f"{format_seconds(submission.seconds)}. The time limit is {format_seconds(limit)}, with up "
        f"to {most} requeue(s).",
        err=True,
    )
    if submission.seconds > (limit - request.site.warning_seconds) * (most + 1):
        click.echo("Warning: that may not be enough. Raise time, nodes or requeues.", err=True)
    if dry_run:
        click.echo(submission.script, nl=False)
        return
    record = submission.send()
    tasks = f", an array of {request.tasks} tasks" * bool(request.tasks)
    click.echo(f"Submitted {SCHEDULERS[request.site.scheduler].title} job {record['id']}{tasks}.")
    click.echo(f"Log: {record['log']}\nProgress: lofistream status {quote(out)}")
