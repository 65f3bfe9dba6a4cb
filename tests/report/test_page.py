"""The page in a real browser, with awkward names wherever the user can put one."""

import base64
import io
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pandas
import pytest
from browser import chromium
from samples import quadratic_rows

import lofistream
from lofistream.pipeline.figures.canvas import short

COLUMNS = [
    "<img src=x onerror=f()>",
    "$5 to $10 \\frac{",
    '体重 & "β" \']]>',
    "_" + "a very long name " * 40 + "end",
    "{{ 7 * 7 }}\x07\u202e",
]
CLASSES = ["</td><script>f()</script>", "نعم $x$"]
FOLDER = '<b>run $1$ & "2"'


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    x, y = quadratic_rows(400, len(COLUMNS))
    table = pandas.DataFrame(x, columns=COLUMNS).assign(label=np.where(y > 0.3, *CLASSES))
    table.to_csv(file := folder / "<i>'&$.csv", index=False)
    data = {"train": str(file), "y": "label", "test_fraction": 0.25}
    pipeline = lofistream.Pipeline(data=data, layers=[{"name": "_one", "rank": 3, "width": 20}])
    lofistream.run(pipeline, folder / FOLDER)
    return lofistream.report(folder / FOLDER)


def test_a_browser_shows_the_page_from_its_one_file_with_names_as_text(page, tmp_path):
    with chromium(tmp_path) as tab:
        tab.open(page)
        asked = {each["request"]["url"] for each in tab.seen("Network.requestWillBeSent")}
        assert [url[-12:] for url in asked if not url.startswith("data:")] == ["/report.html"]
        assert not tab.seen("Log.entryAdded")

        assert tab.value("document.querySelector('h1').textContent") == FOLDER
        text = tab.value("document.body.textContent")
        for name in (*COLUMNS[:4], "{{ 7 * 7 }}\ufffd\ufffd", *CLASSES, "<i>'&$.csv"):
            assert name in text
        assert (
            tab.value("document.querySelectorAll('script, i, h1 *, td *, [onerror]').length") == 0
        )

        cards = tab.value(
            "[...document.images].map(i => [i.naturalWidth, i.alt, i.nextElementSibling.innerText])"
        )
        assert len(cards) == 7
        for width, alt, caption in cards:
            assert width > 0
            assert caption.splitlines()[0] in alt
        assert tab.value("[...document.links].every(a => document.querySelector(a.hash))")

        tab.value("document.querySelectorAll('details').forEach(each => each.open = true)")
        for width in (340, 1280):
            tab.resize(width)
            assert tab.value("document.documentElement.scrollWidth") <= width
            assert tab.value("Math.min(...[...document.images].map(i => i.width))") > 270


def test_names_stay_text_in_the_plots(page):
    images = re.findall(r'base64,([^"]+)"', page.read_text())
    roots = [ElementTree.fromstring(base64.b64decode(image)) for image in images]
    texts = {each.text for root in roots for each in root.iterfind(".//{*}text")}
    assert {short(name, 20) for name in COLUMNS} <= texts
    assert {"$5 to $10 \\frac{", COLUMNS[2]} <= texts


@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_plot_is_a_figure_of_the_callers_own(page):
    import matplotlib
    from matplotlib.figure import Figure

    before, had_pyplot = dict(matplotlib.rcParams.copy()), "matplotlib.pyplot" in sys.modules
    plot = lofistream.plots.directions(page.parent)
    plot.savefig(io.BytesIO(), format="png", dpi=30)
    assert isinstance(plot, Figure)
    assert plot.canvas.manager is None
    assert ("matplotlib.pyplot" in sys.modules) == had_pyplot
    assert dict.items(matplotlib.rcParams.copy()) == dict.items(before)
    model = lofistream.load(page.parent)
    entries = np.hstack([model.layers[0].linear, model.layers[0].vectors])
    assert short(COLUMNS[abs(entries).max(axis=1).argmax()], 40) in plot.reading
