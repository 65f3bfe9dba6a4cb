"""The command that prints what is known of a link without data."""

import json
from pathlib import Path
from typing import Any

import click


@click.command()
@click.argument("link")
@click.option("--rank", type=int, help="How many hidden coordinates. Your own link needs it.")
@click.option("--noise", type=float, help="The standard deviation of Gaussian label noise.")
@click.option("--coefficients", metavar="A,B,...", help="Of the two-layer link. [default: all 1]")
@click.option("--activation", metavar="NAME", help="Of the two-layer link. [default: tanh]")
@click.option(
    "--alpha", "alphas", type=float, multiple=True, help="Give overlaps at this n/d. Repeatable."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def theory(coefficients: str | None, alphas: tuple[float, ...], as_json: bool, **keys: Any) -> None:
    """Show a link's threshold, subspaces, exponents and limiting overlaps.

    LINK is a name such as phase-retrieval, monomial, parity, committee, hermite-3, staircase or
    grand-staircase; your own module:function; or a multi-index recipe file.
    """
    from lofistream.data.generators.multi_index import LinkSettings
    from lofistream.multiindex.theory.summary import summarize

    keys["coefficients"] = coefficients and coefficients.split(",")
    given = {key: value for key, value in keys.items() if value is not None}
    folder = Path()
    if keys["link"].lower().endswith(".toml"):
        from lofistream.data.toml_file import read_toml

        recipe = read_toml(path := Path(given.pop("link")))
        given = {k: v for k, v in recipe.items() if k in LinkSettings.model_fields} | given
        folder = path.parent
    summary = summarize(LinkSettings.parse(given, "").build(folder), alphas or None)
    click.echo(json.dumps(summary.as_json(), indent=2) if as_json else str(summary))
