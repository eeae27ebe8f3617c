"""Which versions of torch, torch_npu, CANN and PyPTO go together, from torch_npu's README and COMPATIBILITY.md."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

# These are the releases of torch_npu that were made for each CANN. The vendor's table lacks some releases.
_CANN_OF = {
    "9.1": ("2.12.0", "2.11.0", "2.10.0.post4", "2.9.0.post6", "2.7.1.post8"),
    "9.0": ("2.9.0.post2", "2.8.0.post4", "2.7.1.post4"),
    "8.5": ("2.9.0", "2.8.0.post2", "2.7.1.post2", "2.6.0.post5"),
    "8.3": ("2.8.0", "2.7.1", "2.6.0.post3"),
    "8.2": ("2.6.0", "2.5.1.post1"),
}
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def cann_version() -> str | None:
    """Returns the installed CANN's version from its files, without loading it, or None if there is none."""
    home = os.environ.get("ASCEND_HOME_PATH")
    files = Path(home).glob("*/ascend_*_install.info") if home else ()
    found = (re.search(r"^version=(\S+)", file.read_text(), re.MULTILINE) for file in files)
    return next((each[1] for each in found if each), None)


def mismatches(versions: Mapping[str, str | None], torch_is_for_cuda: bool) -> list[str]:
    """Returns a message for each conflict between the installed `versions`. A version of None means not installed."""
    torch, torch_npu, cann, pypto = (versions[name] for name in ("torch", "torch-npu", "CANN", "pypto"))
    found = []
    if torch and torch_npu:
        install = f"pip install --force-reinstall torch=={_release(torch_npu, 3)} --index-url {CPU_INDEX}"
        if torch_is_for_cuda:
            found.append(f"torch {torch} is a CUDA build, and torch_npu needs the one for the CPU; run: {install}")
        if _release(torch, 3) != _release(torch_npu, 3):
            found.append(f"torch-npu {torch_npu} needs torch {_release(torch_npu, 3)}, not {torch}; run: {install}")
    if torch_npu and not os.environ.get("ASCEND_HOME_PATH"):
        found.append("torch-npu needs CANN, and ASCEND_HOME_PATH is not set; source CANN's set_env.sh")
    wanted = next((each for each, releases in _CANN_OF.items() if torch_npu in releases), None)
    if cann and wanted and _release(cann, 2) != wanted:
        found.append(f"torch-npu {torch_npu} is made for CANN {wanted}, not {cann}")
    if cann and pypto == "0.2.0" and _release(cann, 2) != "9.0":
        is_later = [int(part) for part in re.findall(r"\d+", cann)[:2]] > [9, 0]
        advice = "uninstall it, to use the PyPTO that CANN brings" if is_later else "it needs pto-isa's headers too"
        found.append(f"pypto 0.2.0 is made for CANN 9.0, not {cann}; {advice}")
    return found


def _release(version: str, parts: int) -> str:
    return ".".join(re.findall(r"\d+", version)[:parts])
