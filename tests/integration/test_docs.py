import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [
    pytest.param(page, id=page.name, marks=[pytest.mark.nnx] * ("import nnx" in page.read_text()))
    for page in PAGES
    if re.search("```(py|console)", page.read_text())
]


@pytest.mark.parametrize("page", WITH_CODE)
def test_the_code_runs_and_prints_what_the_page_says(page, tmp_path):
    text = page.read_text()
    command = [sys.executable, ROOT / "docs/build.py", page]
    fresh = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert fresh == text, "the page is out of date: run python docs/build.py"
    drawn = {picture.name for picture in tmp_path.glob("*.png")}
    assert drawn == set(re.findall(r"\]\((?:docs/)?images/(.*?)\)", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_importing_loads_no_plotting_library_and_changes_no_setting():
    script = """import sys, jax, optax
before = dict(jax.config.values)
import jaxlogloss
assert dict(jax.config.values) == before and "matplotlib" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
