"""The commands that take the user's own files: ingest and predict."""

import os
from collections.abc import Callable
from typing import Any

import click

from lofistream.cli.importing import importing
from lofistream.errors import InputError

Command = Callable[..., None]

# For each option: what it takes, whether it may be repeated, and its help.
_READING = {
    "--x": ("NAME", False, "The array of rows. [default: x]"),
    "--sample-axis": ("AXIS", False, "The name or number of the axis that counts rows."),
    "--absent": ("error|fill", False, "What an absent chunk of a store means."),
    "--part": ("NAME", False, "train, validation or test, of a data set that has parts."),
    "--drop": ("COLUMN", True, "Leave out a column, or all that match a pattern with *."),
    "--missing-values": ("TEXT", True, "What marks a missing value, besides an empty cell."),
    "--unseen": ("error|ignore", False, "For text values that the training data lacks."),
    "--delimiter": ("CHAR", False, "Between cells; also tab or space. [default: found]"),
    "--decimal": (".|,", False, "The decimal mark. [default: found]"),
    "--header-line": ("N", False, "The header's line; 0 for none. [default: found]"),
    "--encoding": ("NAME", False, "Of a text file. [default: utf-8]"),
    "--resize": ("HxW", False, "Scale and centre-crop every image, as 64x64."),
}
_INGESTING = {
    "--label": ("NAME", True, "The label's column or array. [default: y, label, target or class]"),
    "--labels": ("FILE", False, "Labels from another file: an array, or a table."),
    "--class-names": ("NAME", True, "Of the classes 0, 1, 2 and so on."),
    "--task": ("KIND", False, "classification or regression, for runs on this store."),
    "--text": ("COLUMN", True, "Treat a column as text, whatever it holds."),
    "--most-values": ("N", False, "Of a text column, for one-hot encoding. [default: 100]"),
    "--missing": ("error|drop|impute", False, "For rows with missing values. [default: error]"),
    "--dtype": ("TYPE", False, "float32 or float64, for a table's features."),
    "--channels": ("N", False, "1, 3 or 4 for images. [default: 1 if all are grey, else 3]"),
}


def _options(table: dict[str, tuple[str, bool, str]]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for name, (metavar, multiple, text) in reversed(table.items()):
            kind = int if metavar == "N" else str
            command = click.option(name, metavar=metavar, multiple=multiple, type=kind, help=text)(
                command
            )
        return command

    return add


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the reading options that were typed out of `options`."""
    keys = (name[2:].replace("-", "_") for name in _READING | _INGESTING)
    return {key: value for key in keys if (value := options.pop(key, None)) not in (None, ())}


@click.command()
@click.argument("source")
@click.argument("store")
@_options(_INGESTING)
@click.option("--no-label", is_flag=True, help="Write x alone, as for rows to predict.")
@click.option("--test-fraction", type=float, metavar="F", help="Hold out this share of the rows.")
@click.option("--test-store", metavar="STORE", help="For those rows. [default: STORE-test.zarr]")
@click.option("--seed", default=0, help="Of the split, as in a pipeline.")
@click.option("--like", metavar="STORE", help="Encode the rows as those of this store were.")
@_options(_READING)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="As source=FOLDER, of a recipe.",
)
@click.option("--download", is_flag=True, help="Fetch a recipe's files from their publisher.")
def ingest(
    source: str,
    store: str,
    no_label: bool,
    download: bool,
    assignments: tuple[str, ...],
    **options: Any,
) -> None:
    """Turn a table, arrays, images or a recipe's files into a data set."""
    with importing():
        from lofistream.pipeline.drafts import parse_assignment
        from lofistream.pipeline.ingest import ingest as write

    given: dict[str, Any] = _given(options) | ({"download": True} if download else {})
    if label := given.pop("label", None):
        is_file = "labels" not in given and "." in label[0] and os.path.isfile(label[0])
        given |= {"labels": label[0]} if is_file else {"y": label}
    keys = dict(map(parse_assignment, assignments))
    done = write(source, store, labelled=False if no_label else None, set=keys, **given, **options)
    click.echo(done)


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("data")
@click.option("--out", required=True, metavar="PATH", help="A store, or a .csv or .tsv file.")
@click.option("--probabilities", is_flag=True, help="Add each class's, from a logistic readout.")
@click.option("--layer", type=int, metavar="N", help="Write this layer's features instead.")
@click.option(
    "--stage", default="lifted", help="Of that layer: unpooled, projected, filtered or lifted."
)
@click.option("--id", "identifier", metavar="COLUMN", help="Copy this column of a table.")
@_options(_READING)
@click.option("--allow-code", is_flag=True, help="Import the model's own activation function.")
def predict(
    folder: str, data: str, out: str, layer: int | None, allow_code: bool, **options: Any
) -> None:
    """Predict the rows of a store or file with the model in DIR."""
    with importing():
        from lofistream.pipeline.drafts import load_files
        from lofistream.pipeline.folders.loading import load

    model, files = load(folder, allow_code=allow_code), load_files(data, _given(options))
    if layer is not None:
        if options.pop("probabilities"):
            raise InputError("--probabilities belong to predictions, not features. Remove --layer.")
        rows = model.write_features(files, out, layer, **options)
    elif options.pop("stage") != "lifted":
        raise InputError("--stage chooses among a layer's features. Give --layer too.")
    else:
        rows = model.write_predictions(files, out, **options)
    what = "predictions" if layer is None else f"rows of layer {layer}'s features"
    click.echo(f"Wrote {rows:,} {what} to {out}.")
