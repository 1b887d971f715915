"""The one way to remember a result: a file that is whole or absent, and checked when it is read.

A ``.json`` file holds plain values and a ``.safetensors`` file tensors, each with a format and a
checksum. Files of format 1 were written without a checksum, and are taken as they are.
"""

import hashlib
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open

from hcbm.support.files import (
    check_format,
    digest,
    require_writable,
    tensor_digest,
    write_bytes,
    write_json,
)

FORMAT = 2
SEAL = 16  # bytes of checksum after a cached blob
Content = dict[str, Any]


class DamagedError(ValueError):
    """Something in the store does not hold what was written to it."""


def remember(path: Path, compute: Callable[[], Content]) -> Content:
    if (content := recall(path)) is None:
        require_writable(path.parent)
        keep(path, content := compute())
    return content


def recall(path: Path) -> Content | None:
    """What was kept, or None. A damaged file is named in a warning, and counts as absent."""
    try:
        return read(path) if path.exists() else None
    except DamagedError:
        warn_of_damage(path)
        return None


def keep(path: Path, content: Content, version: int = FORMAT) -> None:
    checksum = _checksum(path, content, version)
    if path.suffix == ".json":
        write_json(path, {"format": version} | content | {"checksum": checksum})
    else:
        about = {"format": str(version), "checksum": checksum}
        write_bytes(path, safetensors.torch.save(content, about))


def read(path: Path) -> Content:
    return read_with_format(path, FORMAT)[0]


def read_with_format(path: Path, newest: int, needs_checksum: bool = False) -> tuple[Content, int]:
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
            stated, version = content.pop("checksum", None), int(content.pop("format"))
        else:
            with safe_open(path, "pt") as file:
                about = file.metadata()
                content = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            stated, version = about.get("checksum"), int(about["format"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise DamagedError(f"{path.name} is unreadable") from error
    if version == 1:  # in which only runs had a checksum
        expected = digest(content | {"format": 1}) if needs_checksum else None
    else:
        expected = _checksum(path, content, min(version, newest))
    if stated != expected:  # else it is only the format's number that can be damaged
        check_format(str(path), version, newest)
    if stated != expected or version > newest:
        raise DamagedError(f"{path.name} has changed")
    return content, version


def keep_blob(path: Path, blob: bytes) -> None:
    """Raw bytes for a cache, followed by their checksum."""
    write_bytes(path, blob + _seal(path, blob))


def blob_is_sound(path: Path) -> bool:
    content = path.read_bytes()
    return content[-SEAL:] == _seal(path, content[:-SEAL])


def warn_of_damage(path: Path, others: int = 0) -> None:
    more = f" So are {others:,} more in its cache." if others else ""
    warnings.warn(f"{path} is damaged, and is redone.{more}", RuntimeWarning, stacklevel=3)


def _seal(path: Path, blob: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + blob).digest()[:SEAL]


def _checksum(path: Path, content: Content, version: int) -> str:
    """It covers the name too, so that a sound file in another's place is noticed."""
    if path.suffix != ".json":
        content = {name: tensor_digest(tensor) for name, tensor in content.items()}
    return digest([version, path.name, content])
