"""Loading references that others wrote, from the outside data."""

import ast
import runpy
import typing

import numpy as np
import torch


def cann_bench(outside_data, level, name):
    return runpy.run_path(str(outside_data / "cann_bench" / f"level{level}" / name / "golden.py"))[name]


def sgl_function(outside_data, file, name, *helpers):
    """Only the functions are loaded, because their file imports kernels that need a card."""
    tree = ast.parse((outside_data / "sgl_kernel_npu" / "tests" / file).read_text())
    tree.body = [node for node in tree.body if getattr(node, "name", "") in (name, *helpers)]
    exec(compile(tree, file, "exec"), names := {"np": np, "torch": torch, "F": torch.nn.functional, "typing": typing})
    return names[name]
