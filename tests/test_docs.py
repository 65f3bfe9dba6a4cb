"""The manual's examples run or parse, its links lead somewhere, and its reference is current."""

import re
import runpy
import shlex
import tomllib
import warnings
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner

import lofistream
from lofistream.cli.main import main
from lofistream.engine.sites.settings import Site
from lofistream.pipeline.drafts import Draft
from lofistream.pipeline.sweeps.grid import read_grid

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
# Its commands are run too. Those of other pages need a cluster, a GPU or the reader's files.
TUTORIAL = "docs/tutorial.md"
generate = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/generate.py")))


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language in languages]


def pages_with(*languages):
    return [page for page in PAGES if blocks(page, *languages)]


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


@pytest.mark.parametrize("page", pages_with("python"))
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    """A TOML block whose first line is `# NAME.toml` is saved under that name."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, text in blocks(page, "python", "toml", *["sh"] * (page == TUTORIAL)):
        if language == "python":
            (script := tmp_path / "example.py").write_text(text)
            with warnings.catch_warnings(action="error", category=UserWarning):
                names = runpy.run_path(str(script), names, "__main__")
        elif language == "toml" and (named := re.match(r"# (\S+\.toml)\n", text)):
            Path(named[1]).write_text(text)
        for program, *words in commands(text) if language == "sh" else ():
            if program == "cd":
                monkeypatch.chdir(words[0])
            elif program == "lofistream":
                result = CliRunner().invoke(main, words, catch_exceptions=False)
                assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES)
def test_commands_have_the_options_files_and_extras_that_they_name(page):
    written = [words for _, text in blocks(page, "sh") for words in commands(text)]
    for program, *words in written:
        if program == "lofistream" and not words[0].startswith("-"):
            main.commands[words[0]].make_context(words[0], words[1:])
    inline = re.findall(r"`((?:lofistream|make|python|pip) [^`\n]+)`", PAGES[page])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for program, *words in written + list(map(shlex.split, inline)):
        if program == "lofistream" and words[0].islower() and not words[0].startswith("-"):
            command = main.commands[words[0]]
            options = command.get_params(click.Context(command))
            known = {flag for option in options for flag in option.opts + option.secondary_opts}
            assert {word for word in words if word.startswith("--")} <= known
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "pip":
            extras = re.findall(r"[a-z]\w+", "".join(re.findall(r"\[.*\]", " ".join(words))))
            assert set(extras) <= set(project["optional-dependencies"])
        for word in words:
            if re.match(r"(pipelines|datasets|deploy|benchmarks)/[a-z]", word):
                assert (ROOT / word).exists()


@pytest.mark.parametrize("page", pages_with("toml"))
def test_toml_examples_are_valid_as_parts_of_a_site_file_or_a_pipeline(page):
    site = {"scheduler": "slurm", "time": "1h", "cores": 8, "memory": "8GB"}
    layers = [{"rank": 4, "width": 50}] * 3
    pipeline = {"data": {"train": "../datasets/hierarchy.toml"}, "layers": layers}
    for _, text in blocks(page, "toml"):
        values = tomllib.loads(text)
        if set(values) <= set(Site.model_fields):
            Site.parse(site | values, page)
            continue
        draft = Draft(pipeline | values, ROOT / "pipelines", page)
        draft.settings({})
        if "sweep" in values:
            for _, overrides in read_grid(values["sweep"], {}, page).points():
                draft.settings({}, overrides)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def prose(text):
        return re.sub(r"```.*?```", "", text, flags=re.DOTALL)

    links = re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", re.sub(r"`[^`\n]*`", "", prose(PAGES[page])))
    for file, anchor in links:
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [page for page in list(PAGES)[1:] if f"]({page})" not in PAGES["README.md"]] == []


def test_generated_parts_are_current():
    stale = [page for page, text in PAGES.items() if generate.filled(text) != text]
    assert not stale, "run `make docs`"


def test_the_reference_has_every_setting_command_and_public_name():
    for kind in generate.settings_classes().values():
        for key in kind.model_fields:
            homes = [base for base in kind.__mro__ if key in vars(base).get("__annotations__", ())]
            assert any(key in generate.descriptions(home) for home in homes), (kind, key)
            assert f"`{key}`" in PAGES["docs/settings.md"] + PAGES["docs/api.md"], (kind, key)
    for name in main.commands:
        assert f"### `{name}`" in PAGES["docs/commands.md"]
    for name in lofistream.__all__:
        assert re.search(rf"`(lofistream\.)?{name}`", PAGES["docs/api.md"]), name
