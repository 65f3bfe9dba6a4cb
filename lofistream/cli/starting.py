"""The command that makes a folder to start from."""

import shlex
from pathlib import Path

import click


@click.command()
@click.argument("folder", metavar="[DIR]", default=".")
def init(folder: str) -> None:
    """Write a commented pipeline to start from, and the examples.

    They are pipelines, data recipes and site files. No file is replaced.
    """
    from lofistream.pipeline import starting

    written = starting.init(folder)
    new = sum(written.values())
    kept = f", and left {len(written) - new} that were there" if new < len(written) else ""
    click.echo(f"Wrote {new} files to {Path(folder).resolve()}{kept}. Next:")
    pipeline, out = (shlex.quote(str(Path(folder, name))) for name in ("pipeline.toml", "runs/a"))
    click.echo(f"  lofistream run {pipeline} --out {out}")
