"""Opening a back end by name."""

from functools import cache
from pathlib import Path

from tileproof.backends.base import Backend
from tileproof.backends.pypto.card import PyptoCard
from tileproof.backends.pypto.cpu import PyptoCpu
from tileproof.backends.sim.backend import Simulator
from tileproof.backends.torch_operator import TorchOperator
from tileproof.errors import BadInput
from tileproof.kernel.soc import find_soc

BACKENDS = ("sim", "pypto-cpu", "pypto", "torch")


def card_present() -> bool:
    """Whether the Ascend driver shows a card. Looking does not start it."""
    return any(Path("/dev").glob("davinci[0-9]*"))


def default_backend() -> str:
    return "pypto" if card_present() else "sim"


@cache
def open_backend(name: str | None = None, device: str | None = None, soc: str | None = None) -> Backend:
    """The back end, ready to run; BackendUnavailable if it can't be. There is no fallback."""
    name = name or default_backend()
    chip = find_soc(soc) if soc else None
    if name not in BACKENDS:
        raise BadInput(f"unknown back end {name!r}; the back ends are {', '.join(BACKENDS)}")
    if name == "pypto":
        return PyptoCard(device or "npu", chip)
    if name == "torch":
        return TorchOperator(device or ("npu" if card_present() else "cpu"), chip)
    if device not in (None, "cpu"):
        raise BadInput(f"{name} runs on the CPU alone, not on {device!r}; for a card use the pypto back end")
    return Simulator(chip) if name == "sim" else PyptoCpu(chip)
