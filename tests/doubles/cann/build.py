"""Builds a stub of CANN in a folder, for the torch_npu at a path: python build.py TORCH_NPU_FOLDER FOLDER."""

import re
import subprocess
import sys
from pathlib import Path

LIBRARIES = ("hccl", "graph", "ge_runner", "acl_op_compiler", "acl_tdt_channel", "opapi", "nnopbase")
LOOKED_UP = (
    rb"\0(acl(?:nn|Create|Destroy|Set|rtSet|rtCtxSet|rtGetSys|rtSynchronize|rtCreateEvent|rtQueryEvent|Query)\w+)(?=\0)"
)


def build(package, home):
    """Every function of CANN's that the wheel links to, and that runtime.c lacks, does nothing and reports success."""
    runtime = Path(__file__).with_name("runtime.c")
    binaries = [*package.glob("_C*.so"), *(package / "lib" / f"lib{name}.so" for name in ("torch_npu", "tensorpipe"))]
    listed = subprocess.run(["nm", "-D", "-u", *binaries], capture_output=True, text=True, check=True).stdout
    names = set(re.findall(r" U ((?:acl|rt|Hccl|Msprof|_ZNK?2ge)\w+)$", listed, re.MULTILINE))
    # It looks others up by name.
    text = (package / "lib/libtorch_npu.so").read_bytes()
    names |= {name.decode() for name in re.findall(LOOKED_UP, text)}
    names |= {f"{name}GetWorkspaceSize" for name in names if name.startswith("aclnn")}
    names -= set(re.findall(r"\w+", runtime.read_text()))
    for folder in ("lib64", "opp", "compiler", "runtime"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    (home / "rest.c").write_text("".join(f"long {name}() {{ return 0; }}\n" for name in sorted(names)))
    library = home / "lib64" / "libascendcl.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, runtime, home / "rest.c"], check=True)
    for name in LIBRARIES:
        library.with_name(f"lib{name}.so").symlink_to(library.name)


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
