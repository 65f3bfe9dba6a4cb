"""Fill in the parts of the manual that come from the code. `make docs` runs this.

Such a part lies between `<!-- generated: KIND NAME ... -->` and `<!-- end -->` in any page.
"""

import ast
import inspect
import itertools
import json
import pkgutil
import re
import textwrap
import tomllib
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

import lofistream
from lofistream.cli.main import main
from lofistream.settings import Settings

DOCS = Path(__file__).parent
_PART = re.compile(r"(<!-- generated: (\w+) ?(.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def filled(page: str) -> str:
    kinds = {
        "settings": _settings,
        "commands": _commands,
        "options": _options,
        "api": _api,
        "examples": _examples,
    }
    return _PART.sub(lambda m: f"{m[1]}\n{kinds[m[2]](*m[3].split())}\n\n{m[4]}", page)


def _table(heads: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [heads, ("---",) * len(heads), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


@cache
def settings_classes() -> dict[str, type[Settings]]:
    """By name, all but the private ones."""
    for module in pkgutil.walk_packages(lofistream.__path__, "lofistream."):
        if not re.search(r"\.cuda\.|__main__", module.name):
            import_module(module.name)
    found = Settings.__subclasses__()
    for kind in found:
        found += kind.__subclasses__()
    return {kind.__name__: kind for kind in found if not kind.__name__.startswith("_")}


def descriptions(kind: type[Settings]) -> dict[str, str]:
    """The strings under the class's own fields. Pydantic would parse them at every start."""
    body = ast.parse(inspect.getsource(kind)).body[0].body
    return {
        field.target.id: text.value.value
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _settings(*names: str) -> str:
    rows = []
    for kind in map(settings_classes().__getitem__, names):
        for key, text in descriptions(kind).items():
            field = kind.model_fields[key]
            rows.append((f"`{key}`", _default(field), f"{text} {_allowed(field, text)}"))
    return _table(("Key", "Default", "Meaning"), rows)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, Settings) or field.default in (None, [], {}):
        return ""
    return f"`{json.dumps(field.default)}`"


def _allowed(field: FieldInfo, text: str) -> str:
    """The choices that neither the default nor `text` shows, or a range other than a count's."""
    if get_origin(field.annotation) is Literal:
        choices = [f"`{json.dumps(choice)}`" for choice in get_args(field.annotation)]
        shown = all(choice in text or choice == _default(field) for choice in choices)
        return "" if shown else f"One of {', '.join(choices)}."
    bounds = {
        key: getattr(rule, key) for rule in _rules(field) for key in _BOUNDS if hasattr(rule, key)
    }
    if bounds.get("ge") in (0, 1):
        del bounds["ge"]
    words = [f"{word} {bounds[key]:,}" for key, word in _BOUNDS.items() if key in bounds]
    return f"{' and '.join(words).capitalize()}." if words else ""


def _rules(annotation: Any) -> Iterator[Any]:
    if isinstance(annotation, FieldInfo):
        yield from _rules(annotation.annotation)
        yield from annotation.metadata
    elif get_origin(annotation) is not list:
        for inner in get_args(annotation):
            yield from _rules(inner)


def _option_rows(command: click.Command) -> list[tuple[str, str]]:
    context = click.Context(command)
    records = (p.get_help_record(context) for p in command.params if isinstance(p, click.Option))
    return [(f"`{flags}`", text) for flags, text in filter(None, records)]


def _shared_options() -> list[tuple[str, str]]:
    """Those that say where to run, which every command that computes has."""
    everywhere = _option_rows(main.commands["ingest"])
    shared = [row for row in _option_rows(main.commands["run"]) if row in everywhere]
    return [row for row in shared if not row[0].startswith("`--set")]


def _options() -> str:
    return _table(("Option", "Meaning"), _shared_options())


def _commands(*names: str) -> str:
    parts, shared = [], _shared_options()
    for command in map(main.commands.__getitem__, names):
        usage = " ".join(command.collect_usage_pieces(click.Context(command))[1:])
        text = inspect.cleandoc(command.help)
        parts += [f"### `{command.name}`", f"`lofistream {command.name} {usage}`: {text}"]
        rows = _option_rows(command)
        if computes := set(shared) <= set(rows):
            rows = [row for row in rows if row not in shared]
        if rows:
            parts.append(_table(("Option", "Meaning"), rows))
        if computes:
            parts.append("It also takes the options for [where to run](#where-to-run).")
    return "\n\n".join(parts)


def _examples() -> str:
    """Each pipeline with the first sentence of its opening comment."""
    rows = []
    for path in sorted((DOCS.parent / "pipelines").glob("*.toml"), key=lambda path: path.stem):
        comment = " ".join(re.findall(r"^# (.*)", text := path.read_text(), re.MULTILINE))
        command = "sweep" if "sweep" in tomllib.loads(text) else "run"
        sentence = re.match(r".*?\.(?= |$)", comment)[0]
        rows.append((f"[{path.stem}](../pipelines/{path.name})", f"`{command}`", sentence))
    return _table(("File", "Command", "What it is"), rows)


def public_names(module: Any) -> list[str]:
    own = (
        name
        for name, member in vars(module).items()
        if inspect.isfunction(member) and member.__module__ == module.__name__
    )
    return [name for name in getattr(module, "__all__", own) if not name.startswith("_")]


def _api(owner_name: str, *names: str) -> str:
    """Without `names`, all that the owner exports."""
    owner = pkgutil.resolve_name(owner_name)
    entries = []
    for name in names or public_names(owner):
        member = getattr(owner, name)
        assert member.__doc__, f"{owner_name}.{name} is public, and needs a docstring"
        entries += [f"### `{name}`", *_signature(member, name), *_paragraphs(member.__doc__)]
    return "\n\n".join(entries)


def _signature(member: Any, name: str) -> list[str]:
    if not callable(member) or (
        inspect.isclass(member) and issubclass(member, Exception | Settings)
    ):
        return []
    plain = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != "self"
    ]
    call = textwrap.fill(f"{name}{inspect.Signature(plain)}", 100, subsequent_indent="    ")
    return [f"```text\n{call}\n```"]


def _paragraphs(docstring: str) -> list[str]:
    """A line that starts as "name, name: " describes parameters, and becomes a list's item."""
    first, *rest = inspect.cleandoc(docstring).split("\n\n")
    item = re.compile(r"^([a-z_]\w*(?:, (?:\w+|\.\.\.))*): ", re.MULTILINE)
    return [first, *(item.sub(r"- `\1`: ", paragraph) for paragraph in rest)]


if __name__ == "__main__":
    for path in DOCS.rglob("*.md"):
        path.write_text(filled(path.read_text()))
