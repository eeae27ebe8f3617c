"""Finding earlier results."""

from pathlib import Path
from typing import Any

from tileproof.errors import BadInput
from tileproof.run.result import WENT_WRONG


def find_result(root: Path, case_id: str, run: str | None) -> dict[str, Any] | None:
    """The case's row in the run named; else in the newest run in which it went wrong, or failing that, ran."""
    import pandas as pd

    files = sorted(root.glob("[!.]*/results.parquet"), reverse=True)
    if run is not None:
        files = [path for path in (root / run / "results.parquet", Path(run, "results.parquet")) if path.is_file()][:1]
        if not files:
            raise BadInput(f"there is no run {run} in {root}")
    newest = None
    for file in files:
        try:
            rows = pd.read_parquet(file, filters=[("case_id", "==", case_id)]).to_dict("records")
        except ValueError as error:
            raise BadInput(f"{file}: can't be read ({error})") from None
        for row in rows:
            found = {str(name): value for name, value in row.items()}
            if found["status"] in WENT_WRONG:
                return found
            newest = newest or found
    if run is not None and newest is None:
        raise BadInput(f"the run {run} has no case {case_id}")
    return newest
