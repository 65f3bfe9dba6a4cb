"""Text for bash scripts."""

import os
import shlex
import textwrap
from collections.abc import Iterable
from pathlib import Path

from lofistream.engine.sites.settings import Site


def quote(text: str | Path) -> str:
    """One word on one line: some schedulers take any line that starts with # for a directive."""
    text = str(text)
    if text.isprintable():
        return shlex.quote(text)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(text)) + "'"


def words(arguments: Iterable[str | Path]) -> str:
    return " ".join(map(quote, arguments))


def shebang(site: Site) -> str:
    """Only a login shell is sure to know `module`."""
    return "#!/bin/bash" + " -l" * bool(site.setup)


def prepare_function(site: Site) -> str:
    """The bash function `prepare`: the site's setup, in the folder that we are in now."""
    # Lines of one entry keep their indentation, on which a here-document depends.
    setup = [text if "\n" in text else textwrap.indent(text, "  ") for text in site.setup]
    return "\n".join(["prepare() {", f"  cd {quote(Path.cwd())}", *setup, "}"])


def node_command(site: Site) -> str:
    """Starts one node's workers, given the meeting folder."""
    return words([*site.interpreter, "-m", "lofistream.engine.sites.node"])
