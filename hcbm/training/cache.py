"""Scaled images and frozen features, cached by each image's content.

There is one file for each view of each image, so an interrupted pass resumes, and editing a table
recomputes only the images that are new. The folder can be deleted at any time between runs.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from hcbm.data.dataset import Split
from hcbm.models.backbone import Backbone
from hcbm.support.files import digest, home
from hcbm.support.identity import code_of
from hcbm.support.machine import full_precision
from hcbm.support.memory import blob_is_sound, keep_blob, warn_of_damage
from hcbm.support.progress import progress
from hcbm.support.seeds import stream
from hcbm.training.feeds import Blobs, FeatureFeed, SquareFeed, crop_batch

REVISION = 2  # of the transforms and the files' layout
BATCH = 16
Encoder = Callable[[Tensor], list[bytes]]


def cached_squares(split: Split, rows: Tensor, backbone: Backbone) -> SquareFeed:
    def encode(images: Tensor) -> list[bytes]:
        return [image.numpy().tobytes() for image in images.movedim(1, -1)]

    paths = _fill("images", "", split, rows, 1, backbone, encode)
    return SquareFeed(Blobs(paths, 3 * backbone.side**2), backbone.side)


@full_precision()
def cached_features(
    split: Split,
    rows: Tensor,
    views: int,
    backbone: Backbone,
    weights: str,
    stages: bool,
    device: torch.device,
) -> FeatureFeed:
    """``weights`` identifies the network. One pass serves the SCM and the other models."""

    @torch.no_grad()
    def encode(images: Tensor) -> list[bytes]:
        final, maps = backbone.to(device).eval()(images.to(device))
        # In half precision, since the stages are far longer than the final features.
        halves = [stage.clamp(-6e4, 6e4).half() for stage in maps]
        parts = [part.contiguous().view(torch.uint8) for part in (final, *halves)]
        return [row.numpy().tobytes() for row in torch.cat(parts, dim=1).cpu()]

    final_length = 4 * backbone.sizes.final
    length = final_length + 2 * sum(backbone.sizes.stages)
    paths = _fill("features", weights, split, rows, views, backbone, encode)
    backbone.cpu()
    return FeatureFeed(Blobs(paths, length if stages else final_length), views, backbone.sizes)


def _fill(
    kind: str,
    weights: str,
    split: Split,
    rows: Tensor,
    views: int,
    backbone: Backbone,
    encode: Encoder,
) -> dict[int, Path]:
    """Write the files that are missing or damaged, and return all by ``row * views + view``."""
    code = code_of(type(backbone)).hash
    folder = home() / "cache" / f"{kind}-{digest([REVISION, weights, code, backbone.shape])}"
    paths, missing, damaged = {}, {}, set()
    for row, content in zip(rows.tolist(), split.digests(rows), strict=True):
        for view in range(views):
            path = paths[row * views + view] = folder / content[:2] / f"{content}-{view}"
            if path.is_file() and not blob_is_sound(path):
                damaged.add(path)
            if path in damaged or not path.is_file():
                missing[path] = row, stream(view, content) if view else None
    if damaged:
        warn_of_damage(min(damaged), others=len(damaged) - 1)
    todo = list(missing)
    with progress(f"Caching {kind}", len(todo), "image") as bar:
        for start in range(0, len(todo), BATCH):
            batch = todo[start : start + BATCH]
            numbers, seeds = zip(*(missing[path] for path in batch), strict=True)
            images = {row: split.pixels[row] for row in set(numbers)}
            crops = crop_batch(backbone, [images[row] for row in numbers], seeds)
            for path, blob in zip(batch, encode(crops), strict=True):
                keep_blob(path, blob)
            bar.update(len(batch))
    return paths
