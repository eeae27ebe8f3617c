"""Importing the modules in the folder of a user's file, and recording the process settings that each changes."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tileproof.process_state import ENVIRONMENT, apply, undone

_STATE = "__tileproof_state__"
_set_aside: dict[str, dict[str, ModuleType]] = {}


class _Folder(str):
    """An entry of `sys.path` that is the folder of a user's file. Worker processes inherit it."""


class Loader(SourceFileLoader):
    """A module loader that records, in each module, the process settings that importing it changed."""

    def get_code(self, fullname: str) -> Any:
        """Returns the module's code. It skips bytecode cached within a second of an edit, which may be stale."""
        cached, source = Path(cache_from_source(self.path)), Path(self.path)
        if cached.exists() and cached.stat().st_mtime < source.stat().st_mtime + 1:
            return self.source_to_code(source.read_bytes(), self.path)
        return super().get_code(fullname)

    def exec_module(self, module: ModuleType) -> None:
        with undone(kept=(ENVIRONMENT,)) as state:
            super().exec_module(module)
        setattr(module, _STATE, state)
        apply(state)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        found = PathFinder.find_spec(name, path)
        if found and type(found.loader) is SourceFileLoader and _is_a_users(file := found.loader.path):
            found.loader = Loader(name, file)
        return found


def use_folder(folder: Path) -> None:
    """Makes plain imports find this folder's modules, even if an earlier user folder has modules of the same name."""
    wanted = str(folder)
    others = {entry for entry in sys.path if isinstance(entry, _Folder) and entry != wanted}
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
    # It goes after the libraries, so that it hides none, unless pytest has put another such folder before them.
    sys.path[:] = [entry for entry in sys.path if not (isinstance(entry, _Folder) and entry == wanted)]
    sys.path.insert(next((at for at, entry in enumerate(sys.path) if entry in others), len(sys.path)), _Folder(wanted))
    names = {path.stem for path in folder.glob("*.py")} | {path.parent.name for path in folder.glob("*/__init__.py")}
    for name in names & sys.modules.keys() if others else ():
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        if (home := str(file.parent.parent if file.stem == "__init__" else file.parent)) in others:
            family = [each for each in sys.modules if each.partition(".")[0] == name]
            _set_aside.setdefault(home, {}).update((each, sys.modules.pop(each)) for each in family)
    sys.modules.update(_set_aside.pop(wanted, {}))


def state_of(module: ModuleType) -> dict[str, Any]:
    """Returns the process settings made by importing this module and the user's other modules that it uses."""
    reached, state = [vars(module)], dict[str, Any]()
    for names in reached:
        state = names.get(_STATE, {}) | state
        for value in list(names.values()):
            used = vars(value) if isinstance(value, ModuleType) else {}
            used = value.__globals__ if isinstance(value, FunctionType) else used
            if _STATE in used and not any(used is each for each in reached):
                reached.append(used)
    return state


def _is_a_users(file: str) -> bool:
    return "-packages/" not in file and any(isinstance(e, _Folder) and file.startswith(f"{e}/") for e in sys.path)
