"""Changes that make a golden stale, whether or not the reference's code shows them."""

import json
import os
import sys

import pytest

import tileproof as tp
from support import case_of
from tileproof.golden.probe import SMALL_CASE, choose_probe
from tileproof.golden.store import Store, Unusable
from tileproof.spec.loading import specs_in_file

HEAD = """
import collections, dataclasses, enum, functools, importlib, json, os, pathlib, sys, types
import numpy as np, torch, tileproof as tp
HERE = pathlib.Path(__file__).parent
class Scale(torch.nn.Module):
    def forward(self, x):
        return x * self.by
model = Scale()
"""
# In each, BY changes from 2.0 to 2.001. A file and a variable of that name hold it too.
REFERENCES = {
    "a module's attribute": "model.by = BY\nreference = model",
    "its private attribute": "model._by = BY\nScale.by = property(lambda self: self._by)\nreference = model",
    "its configuration": "model.how = types.SimpleNamespace(by=BY)\nreference = lambda x: x * model.how.by",
    "its weight": "model.by = torch.nn.Parameter(torch.tensor(BY))\nreference = model",
    "a buffer that is not saved": "model.register_buffer('by', torch.tensor(BY), False)\nreference = model",
    "a hook": "model.by = 1\nmodel.register_forward_hook(lambda _, x, y: y * BY)\nreference = model",
    "a built-in module's setting": "model = torch.nn.RReLU(BY, BY).eval()\nreference = model",
    "a file": "reference = lambda x: x * json.loads(open(os.environ['FILE']).read())",
    "a variable": "reference = lambda x: x * float(os.environ.get('BY'))",
    "getenv": "reference = lambda x: x * float(os.getenv('BY'))",
    "globals()": "K = BY\nreference = lambda x: x * globals()['K']",
    "getattr": "K = BY\nreference = lambda x: x * getattr(sys.modules[globals()['__name__']], 'K')",
    "a function's attribute": "def reference(x):\n    return x * reference.by\nreference.by = BY",
    "a name that is added to a library": "np.by = BY\nreference = lambda x: x * np.by",
    "dispatch": "f = functools.singledispatch(lambda x: x)\nf.register(torch.Tensor, lambda x: x * BY)\n"
    "reference = lambda x: f(x.float())",
    "an enum's value": "By = enum.Enum('By', {'IT': BY})\nIT = By.IT\nreference = lambda x: x * IT.value",
    "a field that is set later": "@dataclasses.dataclass\nclass How:\n    pass\nhow = How()\nhow.by = BY\n"
    "reference = lambda x: x * how.by",
    "a registered operator": "@torch.library.custom_op(f'stale::by{id(HERE)}', mutates_args=())\n"
    "def op(x: torch.Tensor) -> torch.Tensor:\n    return x * BY\nNAME = [f'by{id(HERE)}']\n"
    "reference = lambda x: getattr(torch.ops.stale, globals()['NAME'][0])(x)",
    "a default factory": "table = collections.defaultdict(lambda: BY)\n"
    "reference = lambda x: x * table.default_factory()",
    "an exception's value": "def reference(x):\n    try:\n        raise KeyError(BY)\n    except KeyError as error:\n"
    "        return x * error.args[0]",
    "only the late columns": "reference = lambda x: x * torch.where(torch.arange(x.shape[1]) > 256, "
    "float(os.getenv('BY')), 1.0)",
    "only large inputs": "reference = lambda x: x.clamp(max=float(os.getenv('BY')) + 1.9)",
}


def case_with(folder, text, by, shape, monkeypatch):
    folder.mkdir()
    monkeypatch.setenv("BY", by)
    monkeypatch.setenv("FILE", str(folder / "by"))
    (folder / "by").write_text(by)
    spec = '\nspec = tp.operator("f", reference, {"x": "m n"}, dtypes=["fp32"])'
    (folder / "spec.py").write_text(HEAD + text.replace("'BY'", "'B' 'Y'").replace("BY", by) + spec)
    return case_of(specs_in_file(folder / "spec.py")[0], tp.FP32, shape)


@pytest.mark.parametrize("shape", [(3, 300), (60, 300)], ids=["small", "large"])
@pytest.mark.parametrize("change", REFERENCES)
def test_a_change_makes_the_golden_stale(tmp_path, monkeypatch, one_thread, change, shape):
    store, text = Store(tmp_path / "store"), REFERENCES[change]
    store.save(case_with(tmp_path / "before", text, "2.0", shape, monkeypatch), {})
    assert store.load(case_with(tmp_path / "same", text, "2.0", shape, monkeypatch))
    with pytest.raises(Unusable, match="stale"):
        store.load(case_with(tmp_path / "after", text, "2.001", shape, monkeypatch))


def test_an_edit_after_the_import_is_not_taken_for_the_code_that_ran(tmp_path, monkeypatch):
    """The probe is too small to show this one."""
    text, shape = "reference = lambda x: x * (BY if len(x) > 50 else 1)", (60, 300)
    store, case = Store(tmp_path / "store"), case_with(tmp_path / "old", text, "2.0", shape, monkeypatch)
    edited = case_with(tmp_path / "new", text, "3.0", shape, monkeypatch)
    (tmp_path / "old/spec.py").write_text((tmp_path / "new/spec.py").read_text())
    store.save(case, {})
    with pytest.raises(Unusable, match="code of its reference"):
        store.load(edited)


def test_an_edit_within_the_second_is_not_hidden_by_cached_bytecode(project):
    words = ("run", "exp", "--kernel", "k.py:k", "--shape", "3", "--jobs", "1")
    file = project.write("k.py", "k = lambda x: x.exp() * 1")
    project.run("k.py", program=[sys.executable, "-m", "py_compile"])
    before = file.stat()
    file.write_text("k = lambda x: x.exp() * 2")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    project.run(*words, code=1)


@pytest.mark.parametrize(
    ("operator", "shapes", "attributes"),
    [
        ("matmul", [(512, 4096), (4096, 300)], {}),
        ("gather", [(900, 900), (700,)], {}),
        ("topk", [(4000, 4000)], {"k": 3000}),
        ("expand", [(1000, 1)], {"shape": (1000, 2000)}),
    ],
)
def test_a_probe_is_small(operator, shapes, attributes):
    case = case_of(operator, tp.FP32, *shapes, **attributes)
    assert choose_probe(case).of(case).largest_tensor <= SMALL_CASE


def test_a_large_golden_of_an_earlier_release_is_stale_and_a_small_one_is_checked(tmp_path):
    store, small, large = Store(tmp_path), *(case_of("exp", tp.FP32, (size,)) for size in (5, SMALL_CASE + 1))
    for case in (small, large):
        store.save(case, {})
        manifest = json.loads(store.manifest_path(case).read_text())
        del manifest["tileproof"]["probe"]
        store.manifest_path(case).write_text(json.dumps(manifest))
    assert store.load(small)
    with pytest.raises(Unusable, match="no probe"):
        store.load(large)


@pytest.mark.parametrize(
    "text",
    [
        "model.how = types.SimpleNamespace(by=BY)\nScale.by = property(lambda self: self.how.by)\nf = model",
        "def f(x):\n    return x * f.by\nf.by = BY",
        "@torch.library.custom_op('unseen::by', mutates_args=())\ndef op(x: torch.Tensor) -> torch.Tensor:\n"
        "    return x * BY\nf = lambda x: torch.ops.unseen.by(x)",
    ],
)
def test_the_digest_sees_what_the_probe_is_too_small_for(tmp_path, monkeypatch, text):
    text += "\nreference = lambda x: f(x) if len(x) > 50 else x"
    store, before = Store(tmp_path / "store"), case_with(tmp_path / "before", text, "2.0", (60, 300), monkeypatch)
    store.save(before, {})
    assert store.load(case_with(tmp_path / "same", text, "2.0", (60, 300), monkeypatch))
    with pytest.raises(Unusable, match="code of its reference"):
        store.load(case_with(tmp_path / "after", text, "3.0", (60, 300), monkeypatch))
