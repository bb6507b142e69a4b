import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import jaxcovid
from jaxcovid.data import read_collection
from tests.helpers import TINY, class_folders, rows_of

NAMES = ("<img src=x onerror=alert(1)>", "=1+1", r"50% $\x_{&}$ [red]")
# The report forbids scripts, so a page around it does the measuring.
MEASURE = """<iframe src="{url}" style="width: {width}px" onload="
  const page = this.contentDocument;
  document.body.textContent = 'RESULT' + JSON.stringify({{
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    images: [...page.images].map(image => image.naturalWidth > 0),
    checks: page.querySelector('#checks li').getBoundingClientRect().bottom,
  }})"></iframe>"""


@pytest.fixture(scope="module")
def awkward_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    jaxcovid.train(class_folders(folder / "data", names=NAMES), folder / "run", TINY)
    return folder / "run"


def test_users_text_stays_text(awkward_run):
    page = (awkward_run / "report.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page
    assert "&lt;img src=x" in page
    assert "not diagnosis" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "'=1+1" in {row["Class"] for row in rows_of(awkward_run / "tables" / "per_class.csv")}
    assert (
        r"50\% \$\textbackslash{}x\_\{\&\}\$"
        in (awkward_run / "tables" / "per_class.tex").read_text()
    )
    assert NAMES[2] in set(
        ElementTree.parse(awkward_run / "figures" / "roc.svg").getroot().itertext()
    )
    assert {
        example.label for example in read_collection(awkward_run / "manifest.csv").examples
    } == set(NAMES)


@pytest.mark.parametrize("width", [1280, 375])
def test_in_a_browser(awkward_run, width, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not browser:
        pytest.skip("no Chromium on PATH")
    (tmp_path / "page.html").write_text(
        MEASURE.format(url=(awkward_run / "report.html").as_uri(), width=width)
    )
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--allow-file-access-from-files",
        "--dump-dom",
    ] + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = [
        browser,
        *flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "page.html").as_uri(),
    ]
    output = subprocess.run(
        arguments, capture_output=True, text=True, timeout=120, check=True
    ).stdout
    result = json.loads(re.search(r"RESULT(\{.*\})", output)[1])
    assert result["overflow"] == 0
    assert len(result["images"]) > 20
    assert all(result["images"])
    assert result["checks"] < 667, "the shortcut check is on the first screen"
