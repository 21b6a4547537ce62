"""The HTML reports, as headless Chromium shows them."""

import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from engine_models import perceptron

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
HOSTILE = "<img src=x onerror=\"document.title='ran'\"></td><script>document.title='ran'</script>"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")


class Page(HTMLParser):
    """The elements and the text of a page, once the browser has loaded it."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        offline = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
        words = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={path}.profile", *offline]
        dump = subprocess.run(
            [CHROMIUM, *words, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120
        )
        self.feed(dump.stdout)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href", "onerror"} & dict(attributes).keys()
        assert not any("NaN" in value or "inf" in value for _, value in attributes)

    def handle_data(self, data):
        self.text += data


def test_a_run_has_its_charts_and_names_stay_text(truexec):
    model = perceptron()
    model.graph.node[0].name = HOSTILE
    truexec("bench", truexec.save(model), "--iterations", 50, "--profile", "--html", "page.html")
    page = Page(truexec.folder / "page.html")
    assert page.tags.count("svg") == 2 and not {"script", "img"} & set(page.tags)
    assert all(words in page.text for words in [HOSTILE, "samples/s", "Timeline", "too-few-samples"])


def test_a_sweep_has_a_curve_for_each_precision(truexec):
    words = ["--batch", "1,2,4", "--precision", "fp32,fp16", "--iterations", 10, "--warm-up", 0]
    truexec("sweep", truexec.save(perceptron()), *words, "--html", "page.html")
    page = Page(truexec.folder / "page.html")
    assert [page.tags.count(tag) for tag in ("svg", "polyline", "circle")] == [2, 4, 12]
