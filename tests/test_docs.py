"""The Python in the docs runs as it stands."""

import importlib
import re
from pathlib import Path

import pytest

from history import add_run, result
from support import result_of
from tileproof.backends.choose import open_backend
from tileproof.implementations import registry as implementations
from tileproof.readers import registry as readers
from tileproof.run.selection import select
from tileproof.settings import CaseOptions

ROOT = Path(__file__).parent.parent
# The blocks of these two pages are code for the library itself.
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.stem not in ("onnx", "architecture")
]
BLOCKS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks and name != "README.md"])
def test_a_pages_python(project, page):
    add_run(project.root / "reports", 1, [result("a")])
    # Written as a module of tests and of specs: its own tests run, and each spec's cases in one type.
    source = "\n\n".join(BLOCKS[page]) + "\n\ndef test_it_was_imported():\n    assert tp\n"
    printed = project.pytest(project.write("page.py", source), "--tp-dtype", "fp32", "--tp-backend", "torch", "-q")
    assert " passed" in printed


def test_the_readmes_test_fails_as_the_readme_shows(project):
    printed = project.pytest(project.write("test_norm.py", BLOCKS["README.md"][0]), code=1)
    assert "FAILED reference-kernel-bf16-8x512,512-tiny_rows" in printed
    assert "likely cause: eps (eps is 1e-05 in place of 1e-06, at test_norm.py, line 6: " in printed


def test_the_toy_reader_and_implementation_of_the_architecture_page(tmp_path, monkeypatch):
    reader, implementation = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    (tmp_path / "toy.py").write_text(f"{reader}\n{implementation}")
    (tmp_path / "cases.toy").write_text("exp 7\nexp 300\n")
    (tmp_path / "toy_kernel.py").write_text("import numpy as np\nexp = lambda x: np.exp(x)\nexp.on_numpy = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    sorts = (importlib.import_module("toy").NumpyFunction, *implementations.IMPLEMENTATIONS)
    monkeypatch.setattr(implementations, "IMPLEMENTATIONS", sorts)
    monkeypatch.setattr(readers, "READERS", (*readers.READERS, readers.Reader((".toy",), "toy")))
    entries = select([str(tmp_path / "cases.toy")], CaseOptions(kernel="toy_kernel:exp"))
    backend = open_backend(implementations.backend_for([entries[0].case.call.spec]))
    results = [result_of(entry, backend) for entry in entries]
    assert [(each.case_id, each.status) for each in results] == [
        ("exp-exp-fp32-7", "passed"),
        ("exp-exp-fp32-300", "passed"),
    ]


def test_the_flash_attention_of_the_operators_page_on_the_simulator(project):
    (block,) = (each for each in BLOCKS["operators.md"] if "def flash" in each)
    project.write("flash.py", f"import tileproof as tp\nfrom tileproof import tl\n{block}")
    assert "3 passed, 0 failed on sim" in project.run("run", "flash.py")
