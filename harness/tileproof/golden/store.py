"""The golden store: for each golden, a manifest and a data file named by its checksum.

The manifest is renamed into place last, so a reader sees the old golden or the new one, and never a mixture.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import xxhash
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from tileproof.errors import BadInput, GoldenError, first_line
from tileproof.files import replacing
from tileproof.golden.compute import Block, compute_golden, joined
from tileproof.golden.fingerprint import fingerprint
from tileproof.golden.manifest import Manifest, map_tensors, read_manifest, write_tensors
from tileproof.golden.probe import SMALL_CASE, Probe, choose_probe, count_changed
from tileproof.parallel import LONG_RUN, in_parallel
from tileproof.scalars.dtypes import Array
from tileproof.scalars.tensors import checksum
from tileproof.spec.case import Case
from tileproof.spec.spec import Spec

FORMAT_VERSION = 1
_PROBE = "probe_"
Fault: TypeAlias = Literal["missing", "stale", "damaged"]
_OUR_FILE = re.compile(r".*-[0-9a-f]{16}\.(manifest\.json|[0-9a-f]{16}\.weights)|[0-9a-f]{32}\.partial")


class Unusable(GoldenError):
    def __init__(self, fault: Fault, detail: str = "") -> None:
        super().__init__(f"the golden is {fault}" + (f" ({detail})" if detail else ""))
        self.fault = fault


class Provenance(BaseModel):
    format_version: Literal[1]
    case: str
    seed: int
    call: str
    code: str
    input_checksum: str
    checksums: dict[str, str]
    origin: dict[str, Any]
    created: str
    versions: dict[str, str]
    budget_version: int | None = None
    probe: Probe | None = None
    other_origins: list[dict[str, Any]] = []  # Further specs and tables that give the same case.

    @property
    def origins(self) -> list[dict[str, Any]]:
        return [self.origin, *self.other_origins]

    def data_path(self, manifest: Path) -> Path:
        digest = xxhash.xxh3_64_hexdigest(repr(sorted(self.checksums.items())).encode())
        return manifest.with_name(manifest.name.replace(".manifest.json", f".{digest}.weights"))


@dataclass(frozen=True)
class Store:
    root: Path

    def manifest_path(self, case: Case) -> Path:
        """Returns the path of the case's manifest. Cases that differ only in tiling or label share one."""
        digest = xxhash.xxh3_64_hexdigest(f"{case.description}/{case.seed}".encode())
        readable = re.sub(r"[^A-Za-z0-9=,-]", "_", case.description)[:100]
        return self.root / case.call.spec.name / f"{readable}-{digest}.manifest.json"

    def load(self, case: Case, inputs: Sequence[Array] | None = None) -> list[Block]:
        """Returns the case's stored golden, memory-mapped. Raises Unusable if it is missing, stale or damaged."""
        path = self.manifest_path(case)
        if not path.exists():
            raise Unusable("missing")
        try:
            manifest, provenance = _read(path)
            tensors = map_tensors(manifest, provenance.data_path(path))
        except (BadInput, OSError) as error:
            raise Unusable("damaged", str(error)) from None
        if _checksums(tensors) != provenance.checksums:
            raise Unusable("damaged", f"a checksum differs in {provenance.data_path(path)}")
        _check_fresh(case, provenance, case.generate_inputs() if inputs is None else inputs, tensors)
        return _blocks(case, tensors)

    def save(self, case: Case, origin: Mapping[str, Any]) -> int:
        """Computes and writes the golden. Returns its size in bytes."""
        code, inputs = _golden_code(case.call.spec), case.generate_inputs()
        case.call.validate(inputs)
        # The probe is computed first, so that a change of the reference in between makes the golden stale.
        small = (probe := choose_probe(case)).of(case)
        tensors = {} if small is case else _tensors(small, small.generate_inputs(), _PROBE)
        tensors |= _tensors(case, inputs)
        provenance = Provenance(
            format_version=1,
            case=case.description,
            seed=case.seed,
            call=_signature(case),
            code=code,
            budget_version=case.call.spec.budget.version,
            input_checksum=checksum(*inputs),
            checksums=_checksums(tensors),
            origin=dict(origin),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions=_versions(),
            probe=probe,
        )
        path = self.manifest_path(case)
        with suppress(BadInput, FileNotFoundError):
            earlier = _read(path)[1].origins
            provenance.other_origins = [each for each in earlier if each != provenance.origin]
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(provenance.data_path(path)) as file:
            manifest = write_tensors(file, tensors)
        _write_manifest(path, manifest, provenance)
        return provenance.data_path(path).stat().st_size

    def add_origin(self, case: Case, origin: dict[str, Any]) -> None:
        """Records that another spec or table uses this case's golden, so that `prune` keeps it for that one too."""
        path = self.manifest_path(case)
        manifest, provenance = _read(path)
        if origin not in provenance.origins:
            provenance.other_origins.append(origin)
            _write_manifest(path, manifest, provenance)

    def provenances(self) -> dict[Path, Provenance | None]:
        """Returns the metadata of every stored golden by manifest path, with None for one that can't be read."""
        found: dict[Path, Provenance | None] = {}
        for path in self._files("*.manifest.json"):
            try:
                found[path] = _read(path)[1]
            except BadInput:
                found[path] = None
        return found

    def leftovers(self) -> list[Path]:
        """Returns the half-written files, and the data files that no manifest uses. Call it only inside `writing`."""
        data: dict[Path, list[Path]] = {}
        for path in self._files("*.weights"):
            data.setdefault(path.with_name(f"{path.name.rsplit('.', 2)[0]}.manifest.json"), []).append(path)
        loose = self._files("*.partial")
        for manifest, files in data.items():
            if not manifest.exists():
                loose += files
            elif len(files) > 1:
                with suppress(BadInput):
                    current = _read(manifest)[1].data_path(manifest)
                    loose += [path for path in files if path != current]
        return loose

    @contextmanager
    def writing(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Holds the store's write lock, and calls `on_wait` first if another process has it. Readers need no lock."""
        self.root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.root / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            on_wait()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _files(self, pattern: str) -> list[Path]:
        return sorted(path for path in self.root.glob(f"*/{pattern}") if _OUR_FILE.fullmatch(path.name))


def _tensors(case: Case, inputs: Sequence[Array], prefix: str = "") -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for block in joined(compute_golden(case.call, inputs), case.call.outputs):
        at, shape = block.output, case.call.outputs[block.output].shape
        each_element = {"expected": block.values, "budget": block.slack, "unproven": block.unproven}
        tensors |= {f"{prefix}{name}{at}": x.reshape(shape) for name, x in each_element.items() if x is not None}
        if block.groups is not None and not prefix:
            tensors[f"groups{at}"] = block.groups
        if block.provisional and not prefix:
            tensors[f"provisional{at}"] = np.array(True)
    return tensors


def _blocks(case: Case, tensors: Mapping[str, Array], prefix: str = "") -> list[Block]:
    flat = {name: tensor.reshape(-1) for name, tensor in tensors.items()}
    return [
        Block(
            at,
            0,
            flat[f"{prefix}expected{at}"],
            flat.get(f"{prefix}budget{at}"),
            tensors.get(f"{prefix}groups{at}"),
            flat.get(f"{prefix}unproven{at}"),
            f"{prefix}provisional{at}" in tensors,
        )
        for at in range(len(case.call.outputs))
    ]


def _write_manifest(path: Path, manifest: Manifest, provenance: Provenance) -> None:
    manifest.tileproof = provenance.model_dump()
    with replacing(path) as file:
        file.write(manifest.to_bytes())


def _check_values(case: Case, probe: Probe, inputs: Sequence[Array], tensors: Mapping[str, Array]) -> None:
    try:
        small = probe.of(case)
        given = inputs if small is case else small.generate_inputs()
        count = count_changed(small, given, _blocks(small, tensors, "" if small is case else _PROBE))
    except (ValueError, LookupError) as error:
        cause = error if isinstance(error, BadInput) else first_line(error)
        raise Unusable("stale", f"its probe can't be run: {cause}") from None
    if count:
        raise Unusable("stale", "its reference now gives other values")


def _read(path: Path) -> tuple[Manifest, Provenance]:
    manifest = read_manifest(path)
    version = (manifest.tileproof or {}).get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise GoldenError(f"{path} is of format version {version}, which needs a newer tileproof")
    try:
        return manifest, Provenance.model_validate(manifest.tileproof)
    except ValidationError:
        raise BadInput(f"{path}: its provenance (the tileproof key) is missing or incomplete") from None


def _check_fresh(case: Case, provenance: Provenance, inputs: Sequence[Array], tensors: Mapping[str, Array]) -> None:
    """Raises Unusable if the golden is stale."""
    spec = case.call.spec
    if provenance.probe is None and case.largest_tensor > SMALL_CASE:
        raise Unusable("stale", "an earlier release wrote it, with no probe to check it by")
    stored_inputs = provenance.case, provenance.seed, provenance.input_checksum
    if stored_inputs != (case.description, case.seed, checksum(*inputs)):
        raise Unusable("stale", "its inputs changed")
    stored_code = provenance.code, provenance.call, provenance.budget_version or 1
    if stored_code == (_golden_code(spec), _signature(case), spec.budget.version):
        _check_values(case, provenance.probe or Probe(), inputs, tensors)
        return
    # Earlier releases computed their digests differently, so a small golden of theirs is recomputed and compared.
    may_be_the_same = provenance.budget_version is None and case.largest_tensor <= SMALL_CASE
    if not (may_be_the_same and _same_tensors(tensors, _tensors(case, inputs))):
        raise Unusable("stale", "the code of its reference or budget changed, or its case did")


def _same_tensors(stored: Mapping[str, Array], today: Mapping[str, Array]) -> bool:
    """Returns whether two sets of named tensors are equal, allowing fp64 values to differ in their last bits."""

    def agree(old: Array, new: Array) -> bool:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        if old.dtype == np.float64:
            return np.allclose(old, new, 1e-12, 0, equal_nan=True)
        return checksum(old) == checksum(new)

    return stored.keys() == today.keys() and all(agree(stored[name], today[name]) for name in stored)


def _signature(case: Case) -> str:
    return f"{case.call} in {case.call.compute}"


def _checksums(tensors: Mapping[str, Array]) -> dict[str, str]:
    arrays = list(tensors.values())
    sums = in_parallel(checksum, arrays) if sum(x.size for x in arrays) > LONG_RUN else map(checksum, arrays)
    return {name: f"{x.dtype.name}{list(x.shape)}:{each}" for name, x, each in zip(tensors, arrays, sums, strict=True)}


@cache
def _golden_code(spec: Spec) -> str:
    return fingerprint(spec.reference, spec.budget, *filter(None, [spec.valid]))


@cache
def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("tileproof", "numpy", "torch")}
