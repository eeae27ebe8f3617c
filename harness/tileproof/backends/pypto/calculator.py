"""Building PyPTO's calculator, the C++ library that its interpreter computes with."""

import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock

from tileproof.errors import BackendUnavailable
from tileproof.scalars.tensors import import_torch

_LIBRARY = "libtile_fwk_calculator.so"
# PyPTO's own project fixes the standard at C++17, which torch's headers refuse from 2.14 on.
_PROJECT = """
cmake_minimum_required(VERSION 3.16.3)
project(calculator LANGUAGES C CXX)
add_subdirectory("${SOURCE}" pypto)
set_target_properties(tile_fwk_calculator PROPERTIES CXX_STANDARD ${STANDARD})
"""


def calculator() -> Path:
    """Returns the path of the calculator for the installed pypto and torch. It is built once, in the user's cache."""
    versions = f"pypto {metadata.version('pypto')}, torch {metadata.version('torch')}"
    folder = platformdirs.user_cache_path("tileproof") / f"calculator-{xxhash.xxh3_64_hexdigest(versions.encode())}"
    library = folder / _LIBRARY
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "build.lock"):
            if not library.exists():
                _build(library, versions)
    return library


def _build(library: Path, versions: str) -> None:
    missing = [tool for tool in ("cmake", "make", "g++") if shutil.which(tool) is None]
    if missing:
        raise BackendUnavailable(f"pypto-cpu needs {' and '.join(missing)} to build PyPTO's calculator")
    print(f"Building PyPTO's calculator for {versions} in {library.parent}. It takes a minute, once.", file=sys.stderr)
    torch = import_torch()
    source = Path(str(metadata.distribution("pypto").locate_file("pypto/lib/calculator")))
    settings = {
        "SOURCE": source,
        "STANDARD": 20 if torch.__version__ >= (2, 14) else 17,
        "CMAKE_BUILD_TYPE": "Release",
        "PY3_MOD_TORCH_VERSION": torch.__version__,
        "PY3_MOD_TORCH_ROOT_PATH": Path(torch.__file__).parent,
        "PY3_MOD_TORCH_C_GLIBCXX_USE_CXX11_ABI": int(torch.compiled_with_cxx11_abi()),
    }
    log = library.with_name("build.log")
    with tempfile.TemporaryDirectory(dir=library.parent) as build, log.open("w") as output:
        Path(build, "CMakeLists.txt").write_text(_PROJECT)
        configure = ["cmake", "-S", build, "-B", build, *(f"-D{k}={v}" for k, v in settings.items())]
        for command in (configure, ["cmake", "--build", build, "-j", "2"]):
            if subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, check=False).returncode:
                raise BackendUnavailable(f"PyPTO's calculator did not build; the compiler's output is in {log}")
        Path(build, "pypto", _LIBRARY).replace(library)
