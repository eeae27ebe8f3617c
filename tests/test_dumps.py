"""`tileproof judge`, and the files that it reads."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from safetensors.torch import save_file

import tileproof as tp
from tileproof.cli import main
from tileproof.golden.manifest import HEADER, write_tensors
from tileproof.golden.tensor_files import read_tensor
from tileproof.scalars.tensors import to_numpy

X = torch.linspace(-3, 3, 24).reshape(4, 6).bfloat16()
TENSORS = {"x": X, "y": X.softmax(-1), "wrong": X.softmax(0)}


def save_manifest(header):
    with Path("t.weights").open("wb") as file:
        manifest = write_tensors(file, {name: to_numpy(tensor) for name, tensor in TENSORS.items()})
    if not header:
        Path("t.weights").write_bytes(Path("t.weights").read_bytes()[len(HEADER) :])
        for entry in manifest.tensors.values():
            entry.byteOffset -= len(HEADER)
    Path("t.manifest.json").write_bytes(manifest.to_bytes())


def save_each(suffix, save):
    for name, tensor in TENSORS.items():
        save(tensor, f"{name}{suffix}")


FORMATS = {
    "raw": (lambda: save_each(".bin", lambda x, name: to_numpy(x).tofile(name)), "{}.bin"),
    "npy of bits": (lambda: save_each(".npy", lambda x, name: np.save(name, to_numpy(x))), "{}.npy"),
    "npy widened": (lambda: save_each(".npy", lambda x, name: np.save(name, x.float().numpy())), "{}.npy"),
    "pt": (lambda: save_each(".pt", torch.save), "{}.pt"),
    "pt of several": (lambda: torch.save(TENSORS, "t.pt"), "t.pt:{}"),
    "safetensors": (lambda: save_file(TENSORS, "t.safetensors"), "t.safetensors:{}"),
    "manifest": (lambda: save_manifest(True), "t.manifest.json:{}"),
    "manifest without a header": (lambda: save_manifest(False), "t.manifest.json:{}"),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", FORMATS)
def test_each_format(form, capsys):
    save, name = FORMATS[form]
    save()
    words = ["judge", "softmax", name.format("x"), "--shape", "4x6", "--dtype", "bf16", "--actual"]
    assert main([*words, name.format("y")]) == 0
    assert main([*words, name.format("wrong")]) == 1 and "elements are wrong" in capsys.readouterr().out
    assert main([*words, name.format("wrong"), "--attr", "axis=0"]) == 0


def test_a_scalar_operand_and_two_outputs():
    x = np.array([[3, 1, 2]], np.float32)
    for name, array in {"x": x, "sum": x + 0.5, "values": x[:, :1], "at": np.zeros((1, 1), np.int32)}.items():
        np.save(name, array)
    assert main(["judge", "add", "x.npy", "fp32:0.5", "--actual", "sum.npy"]) == 0
    assert main(["judge", "add", "x.npy", "0.25", "--actual", "sum.npy"]) == 1
    np.save("at", tp.reference("topk", x, k=1)[1])
    assert main(["judge", "topk", "x.npy", "--attr", "k=1", "--actual", "values.npy", "at.npy"]) == 0


class RunsCode:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["x.bin"], "x.bin: is raw data, so it needs --shape and --dtype"),
        (["x.bin", "--shape", "4x6", "--dtype", "fp32"], "has 48 bytes, and fp32 4x6 takes 96; that is 2 bytes"),
        (["t.safetensors"], "name one of its tensors"),
        (["t.safetensors:x", "--dtype", "fp16"], "holds bf16 4x6, where fp16 4x6 is expected"),
        (["missing.npy"], "no such file"),
        (["code.pt"], "never run"),
        (["code.npy"], "code.npy: can't be read"),
    ],
)
def test_a_bad_dump(words, message, capsys):
    FORMATS["raw"][0]()
    FORMATS["safetensors"][0]()
    torch.save(RunsCode(), "code.pt")
    np.save("code.npy", np.array([RunsCode()]))
    assert main(["judge", "softmax", *words, "--actual", "y.bin"]) == 2
    assert message in capsys.readouterr().err and not Path("ran").exists()


JSON = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=9), st.lists, max_leaves=4)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_a_damaged_manifest_gives_a_clean_error(data):
    save_manifest(True)
    manifest = json.loads(Path("t.manifest.json").read_text())
    table = data.draw(st.sampled_from([manifest, manifest["tensors"], manifest["tensors"]["x"]]))
    table[data.draw(st.sampled_from(sorted(table)))] = data.draw(JSON | st.sampled_from(["int4", "fp8", "bottom"]))
    text = json.dumps(manifest).encode()
    Path("t.manifest.json").write_bytes(text[: data.draw(st.none() | st.integers(0, len(text)))])
    try:
        assert read_tensor("t.manifest.json:x", None, None).size
    except tp.BadInput as error:
        assert "t.manifest.json" in str(error) and "Error:" not in str(error)


def test_the_example(project):
    project.run(Path(__file__).parent.parent / "examples/dumps/dump_matmul.py", program=[sys.executable])
    words = ("judge", "matmul", "a.bin", "b.bin", "--actual", "c.bin", "--shape", "48x200x72", "--dtype", "fp16")
    assert "passed" in project.run(*words)
