"""The Python in the docs runs as it stands."""

import re
from pathlib import Path

import pytest

from history import add_run, result

ROOT = Path(__file__).parent.parent
# The one block of onnx.md is a row of a table.
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.name != "onnx.md"]
BLOCKS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_a_pages_python(project, page):
    add_run(project.root / "reports", 1, [result("a")])
    # Written as a module of tests and of specs: its own tests run, and each spec's cases in one type.
    source = "\n\n".join(BLOCKS[page]) + "\n\ndef test_it_was_imported():\n    assert tp\n"
    printed = project.pytest(project.write("page.py", source), "--tp-dtype", "fp32", "--tp-backend", "torch", "-q")
    assert " passed" in printed
