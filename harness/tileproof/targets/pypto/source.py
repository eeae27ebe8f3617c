"""Printing a tile program as a PyPTO module that needs only pypto and torch."""

from collections import Counter

from tileproof.kernel.program import Buffer, Program, Stage
from tileproof.kernel.routine import Routine
from tileproof.kernel.soc import Soc
from tileproof.scalars.dtypes import FLOATS, Shape, format_shape
from tileproof.targets.base import Generated
from tileproof.targets.pypto.forms import storage
from tileproof.targets.pypto.loops import LoopNest
from tileproof.targets.pypto.memory import plan_stage
from tileproof.targets.pypto.routines import RoutineNest
from tileproof.targets.pypto.syntax import INDENT, Names, index_list, listed, pypto_type, wrapped

_DEVICE = 'DEVICE = "npu" if hasattr(torch, "npu") else "cpu"'


def print_module(program: Program, title: str) -> Generated:
    """Returns the source of a lowered program, with `title` as its docstring."""
    module = _Module(program)
    title = title.replace("\\", "\\\\").replace('"', '\\"')
    header = [f'"""{title}"""', "", "import pypto", "import torch", "", _DEVICE, *module.constants()]
    parts = [header, module.kernel_function(), module.launch_function(), module.main()]
    source = "\n\n\n".join("\n".join(part) for part in parts) + "\n"
    definitions = "\n\n\n".join("\n".join(part) for part in (module.constants(), *parts[1:3]) if part)
    return Generated(program, source, module.kernel, module.launcher, definitions.strip())


class _Module:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.names = Names({"DEVICE"})
        self.launcher = self.names.new(program.name)
        self.kernel = self.names.new(f"{program.name}_kernel")
        self.buffers = {buffer: self.names.new(buffer.name) for buffer in program.buffers}
        windows = [window for stage in program.stages for window in stage.windows]
        # A buffer is declared with the shape that the first stage to use it needs.
        self.shapes = {buffer: (1, 1, *buffer.shape)[-max(len(buffer.shape), 2) :] for buffer in program.buffers}
        self.shapes |= {window.buffer: window.shape for window in reversed(windows)}
        self.inputs, self.outputs = program.located("input"), program.located("output")
        self.parameters = self.inputs + program.located("constant") + self.outputs

    def constants(self) -> list[str]:
        return [
            f"{self.buffers[buffer].upper()} = "
            f"torch.tensor({index_list(buffer.values.reshape(-1))}, dtype=torch.{buffer.dtype.torch})"
            for buffer in self.program.buffers
            if buffer.values is not None
        ]

    def kernel_function(self) -> list[str]:
        lines = ["@pypto.frontend.jit", f"def {self.kernel}("]
        lines += [f"{INDENT}{self.buffers[b]}: pypto.Tensor({self.declared(b)})," for b in self.parameters]
        lines.append("):")
        for buffer in self.program.located("scratch"):
            name = self.buffers[buffer]
            lines.append(f'{INDENT}{name} = pypto.tensor({self.declared(buffer)}, "{name}")')
        tensors = {(buffer, shape): self.buffers[buffer] for buffer, shape in self.shapes.items()}
        seen: Counter[str] = Counter()
        for stage in self.program.stages:
            if seen:
                lines.append("")
            lines.append(f"{INDENT}# {_summary(stage, self.program.soc)}")
            lines += self.reshapes(stage, tensors)
            seen[stage.name] += 1
            label = stage.name + (str(seen[stage.name]) if seen[stage.name] > 1 else "")
            nest = RoutineNest if isinstance(stage, Routine) else LoopNest
            lines += nest(stage, label, tensors, self.names.taken).source(len(self.program.stages) == 1)
        return lines

    def declared(self, buffer: Buffer) -> str:
        return f"{listed(self.shapes[buffer])}, {pypto_type(storage(buffer.dtype))}"

    def reshapes(self, stage: Stage, tensors: dict[tuple[Buffer, Shape], str]) -> list[str]:
        lines = []
        for window in stage.windows:
            if (window.buffer, window.shape) not in tensors:
                whole = self.buffers[window.buffer]
                name = tensors[window.buffer, window.shape] = self.names.new(f"{whole}_{format_shape(window.shape)}")
                lines.append(f"{INDENT}{name} = pypto.reshape({whole}, {listed(window.shape)}, inplace=True)")
        return lines

    def launch_function(self) -> list[str]:
        inputs, outputs = ([self.buffers[buffer] for buffer in group] for group in (self.inputs, self.outputs))
        device = f"{(inputs + outputs)[0]}.device"
        lines = [f"def {self.launcher}({', '.join(inputs + [f'{name}=None' for name in outputs])}):"]
        for buffer, name in zip(self.outputs, outputs, strict=True):
            lines.append(f"{INDENT}if {name} is None:")
            lines += wrapped(2, f"{name} = torch.empty", _allocation(buffer, device if inputs else "DEVICE"))
        lines += wrapped(1, self.kernel, (self.argument(buffer, device) for buffer in self.parameters))
        return [*lines, f"{INDENT}return {', '.join(outputs)}"]

    def argument(self, buffer: Buffer, device: str) -> str:
        name, shape = self.buffers[buffer], buffer.shape
        if buffer.values is not None:
            name, shape = f"{name.upper()}.to({device})", (buffer.values.size,)
        name += ".contiguous()" if buffer.location == "input" else ""
        name += f".view({listed(self.shapes[buffer])})" if self.shapes[buffer] != shape else ""
        return name if storage(buffer.dtype) is buffer.dtype else f"{name}.view(torch.{storage(buffer.dtype).torch})"

    def main(self) -> list[str]:
        lines = ['if __name__ == "__main__":']
        for buffer in self.inputs:
            make = "torch.randn" if buffer.dtype in FLOATS else "torch.zeros"
            lines += wrapped(1, f"{self.buffers[buffer]} = {make}", _allocation(buffer, "DEVICE"))
        result = self.names.new("result")
        return [
            *lines,
            f"{INDENT}{result} = {self.launcher}({', '.join(self.buffers[buffer] for buffer in self.inputs)})",
            f'{INDENT}print({result} if DEVICE == "npu" else "Compiled. Without a card, PyPTO computes no values.")',
        ]


def _allocation(buffer: Buffer, device: str) -> list[str]:
    return [listed(buffer.shape), f"dtype=torch.{buffer.dtype.torch}", f"device={device}"]


def _summary(stage: Stage, soc: Soc) -> str:
    places = [place for step in stage.steps for place in plan_stage(step)]
    peaks = {place.location: place.end for place in sorted(places, key=lambda place: place.end)}
    memory = ", ".join(f"{name} {100 * peaks[name] / soc.memories[name]:.0f}%" for name in sorted(peaks))
    if isinstance(stage, Routine):
        return f"loops over blocks; {memory}"
    return f"{stage.name} over {format_shape(stage.extent)} in views of {format_shape(stage.view)}; {memory}"
