"""Cache what is measured on stored runs, so that a second build need not measure it again."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hcbm.experiments.run import RECORD, Run
from hcbm.support.files import digest, home, write_json

Row = dict[str, Any]


def remembered(runs: Sequence[Run], settings: Any, measure: Callable[[], list[Row]]) -> list[Row]:
    """An edit to the library, outside ``report``, empties this cache, so it can never hide one."""
    records = [hashlib.sha256((run.path / RECORD).read_bytes()).hexdigest() for run in runs]
    path = home() / "cache" / "measures" / f"{digest([_library(), records, settings])}.json"
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        write_json(path, rows := measure())
        return rows


@cache
def _library() -> str:
    root = Path(__file__).parents[1]
    files = [path for path in sorted(root.rglob("*.py")) if root / "report" not in path.parents]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
