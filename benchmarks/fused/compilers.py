"""Right kernels that nobody wrote by hand: the reference itself, and what two compilers make of it."""

import logging

import torch
from torch.utils import _pytree as pytree

log = logging.getLogger(__name__)


def _cloned(case):
    return pytree.tree_map_only(torch.Tensor, torch.clone, (case.args, case.kwargs))


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _with_tensors(tree, tensors):
    remaining = iter(tensors)
    return pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), tree)


def eager(case):
    args, kwargs = _cloned(case)
    with torch.no_grad():
        return case.reference(*args, **kwargs)


class _OverTensors(torch.nn.Module):
    """A case's reference as a module that takes and returns only tensors."""

    def __init__(self, case):
        super().__init__()
        self.reference = case.reference
        self.leaves, self.structure = pytree.tree_flatten((case.args, case.kwargs))
        self.places = [place for place, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        for place in self.places:
            self.leaves[place] = None

    def forward(self, *tensors):
        leaves = list(self.leaves)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor.clone()
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return tuple(_tensors(self.reference(*args, **kwargs)))


def _inputs(case):
    return tuple(_tensors((case.args, case.kwargs)))


def compiled(case):
    """Returns inductor's kernel for the whole reference, or None if the reference is not one graph."""
    expected = eager(case)
    function = torch.compile(_OverTensors(case).eval(), fullgraph=True, dynamic=False)

    def kernel(case):
        # All operators share one forward method, so they share its limit on compilations.
        limits = torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=4096)
        with torch.no_grad(), limits:
            return _with_tensors(expected, function(*_inputs(case)))

    try:
        kernel(case)
    except Exception as error:
        log.info("torch.compile refused the reference: %s", error)
        return None
    return kernel


def onnx_runtime(case):
    """Returns onnxruntime's kernel, or None. The exporter refuses control flow that depends on the data."""
    import onnxruntime

    expected = eager(case)
    if any(tensor.dtype == torch.bfloat16 for tensor in (*_inputs(case), *_tensors(expected))):
        return None
    names = [f"input_{index}" for index in range(len(_inputs(case)))]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4

    def kernel(case):
        given = dict(zip(names, _inputs(case), strict=True))
        feed = {used.name: given[used.name].contiguous().numpy() for used in runtime.get_inputs()}
        # The exporter leaves the result of an fp16 cumsum in fp32, so that last rounding is done here.
        outputs = zip(runtime.run(None, feed), _tensors(expected), strict=True)
        return _with_tensors(expected, [torch.from_numpy(output).to(like.dtype) for output, like in outputs])

    try:
        with torch.no_grad():
            module = _OverTensors(case).eval()
            program = torch.onnx.export(module, _inputs(case), input_names=names, dynamo=True, verbose=False)
        model = program.model_proto.SerializeToString()
        runtime = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        kernel(case)
    except Exception as error:
        log.info("The exporter or onnxruntime refused the reference: %s", error)
        return None
    return kernel
