"""The commands that look at a run folder or a store, and change nothing."""

import click

from lofistream.errors import InputError


@click.command()
@click.argument("folder", metavar="DIR")
def status(folder: str) -> None:
    """Show how far a run or a sweep has got."""
    from lofistream.pipeline.folders.status import status as describe

    facts = describe(folder)
    width = max(map(len, facts))
    click.echo("\n".join(f"{name:<{width}}  {text}" for name, text in facts.items()))


@click.command()
@click.argument("location", metavar="STORE|DIR")
def verify(location: str) -> None:
    """Read all of a store or a run folder, and name what is damaged."""
    from lofistream.pipeline.folders.verification import verify as check

    findings = check(location)
    for line in (*findings.faults, *findings.remarks):
        click.echo(line)
    if count := len(findings.faults):
        raise InputError(f"Found {count:,} fault{'s' * (count > 1)} in {location}.")
    click.echo(f"{location} is sound: {findings.summary}.")
