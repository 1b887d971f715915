"""What a user can say in place of each guess."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from hcbm.support.checks import one_of, whole

KINDS: Final = ("binary", "categorical", "ordinal", "continuous")
LISTS = ("concepts", "ignore", "missing", "classes")  # the options that take several names


@dataclass(frozen=True)
class Options:
    """The options of ``hcbm.load`` that apply to a table. None leaves the choice to the reader."""

    image: str | None = None
    target: str | None = None
    split: str | None = None
    group: str | None = None
    concepts: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    kinds: Mapping[str, str | Sequence[Any]] = field(default_factory=dict)
    missing: Sequence[str] | None = None
    task: str | None = None
    classes: Sequence[str] | None = None
    image_root: Path | None = None
    seed: int = 0
    header_row: int | None = None
    sheet: str | None = None
    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        whole("seed", self.seed, low=0)
        if self.header_row is not None:
            whole("header_row", self.header_row)
        if self.task is not None:
            one_of("task", self.task, ("classification", "regression"))
        if self.decimal is not None:
            one_of("decimal", self.decimal, (".", ","))
        one_character = isinstance(self.separator, str) and len(self.separator) == 1
        if self.separator is not None and (not one_character or self.separator in '"\r\n'):
            raise ValueError(f"separator must be one character, as ';', not {self.separator!r}.")
        if self.image_root is not None and not self.image_root.is_dir():
            raise ValueError(f"image_root must be a folder, and {str(self.image_root)!r} is not.")
        if not isinstance(self.kinds, Mapping):
            raise ValueError(f"kinds must map column names to kinds, not be {self.kinds!r}.")
        for column, kind in self.kinds.items():
            if not isinstance(kind, list | tuple | range):
                one_of(f"kinds[{column!r}], unless it is a list of levels,", kind, KINDS)
