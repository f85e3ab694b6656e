"""The manual's code runs, and its generated page is current."""

import pathlib
import re
import runpy
import shutil

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, str(page), "exec"), {"__name__": "page"})


def test_the_table_of_operators_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_operators.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/write_operators.py"
