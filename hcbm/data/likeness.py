"""Which images look most alike, judged by 16 x 16 thumbnails.

The sums are of small whole numbers, which floats hold exactly. So from the same thumbnails every
machine finds the same neighbours, and draws the same split.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hcbm.data.pixels import THUMBNAIL, Files

NEIGHBOURS = 12
TREES, LEAF = 3, 512  # each tree sorts the images into leaves, and only a leaf's are compared
CONTRAST = 24  # the standard deviation that every thumbnail is given
FAR = 2**24  # more than any squared distance
BATCH = 2048
# Copies stand out twice: their distance is a small share of that to either's last neighbour, and
# no pixel differs much. The second limit tells apart small shapes on one background.
SAVED_TWICE = (0.2, CONTRAST // 2)
# Shifted copies are as alike as a few unrelated images are, so they count only where they abound.
SHIFTED, CLEARLY_SHIFTED, ABOUND = (0.4, 2 * CONTRAST), (0.3, 2 * CONTRAST), 0.05


class Likeness(NamedTuple):
    nearest: Tensor  # N x NEIGHBOURS row numbers, the most alike first; -1 where there are no more
    copies: Tensor  # pairs of row numbers, M x 2


def thumbnails(pixels: Tensor | Files) -> Tensor:
    """N x 16 x 16 x 3 bytes."""
    if not isinstance(pixels, Tensor):
        return pixels.thumbnails
    parts = (part.movedim(3, 1).float() for part in pixels.split(64))
    return torch.cat([F.adaptive_avg_pool2d(x, THUMBNAIL).byte().movedim(1, 3) for x in parts])


def compare(small: Tensor, digests: Sequence[str]) -> Likeness:
    """Compare thumbnails, whatever their order. Of identical images, only the first takes part."""
    first = dict(reversed([(digest, row) for row, digest in enumerate(digests)]))
    rows = torch.tensor([first[digest] for digest in sorted(first)])
    plain = torch.cat([_standard(small[part]) for part in rows.split(BATCH)])
    views = plain, torch.cat([_upright(part) for part in plain.split(BATCH)])
    distances, near = _neighbours(views)
    nearest = torch.full((len(small), NEIGHBOURS), -1)
    nearest[rows] = rows[near].where(distances < FAR, -1)
    return Likeness(nearest, rows[_copies(views, distances, near)])


def _copies(views: Sequence[Tensor], distances: Tensor, near: Tensor) -> Tensor:
    # What a twentieth of all images have in common is a kind of picture, and not one picture.
    usual = distances[:, min(NEIGHBOURS - 1, max(1, len(near) // 20))]
    ratios = (distances.double() / torch.minimum(usual[:, None], usual[near])).sqrt()
    rows, places = ((ratios < SHIFTED[0]) & (usual[:, None] < FAR)).nonzero().T
    pairs, ratios = torch.stack([rows, near[rows, places]], dim=1), ratios[rows, places]
    gaps, squares = torch.cat([_differences(views, part) for part in pairs.split(BATCH)]).T
    # Halving the size leaves a sixteenth of noise's squares, and up to a quarter of a shift's.
    moved = 11 * distances[rows, places] > squares

    def within(limits: tuple[float, int]) -> Tensor:
        return (ratios < limits[0]) & (gaps <= limits[1])

    many = len(pairs[within(CLEARLY_SHIFTED) & moved].unique()) >= max(ABOUND * len(near), 20)
    return pairs[within(SHIFTED if many else SAVED_TWICE)]


def _differences(views: Sequence[Tensor], pairs: Tensor) -> Tensor:
    """For each pair, the widest gap at any pixel, and the sum of the squared gaps."""
    gaps = torch.stack([view[pairs].int().diff(dim=1).abs().flatten(1) for view in views])
    return torch.stack([gaps.amax(dim=2), gaps.square().sum(dim=2)], dim=2).amin(dim=0)


def _neighbours(views: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each image's nearest in any view, and their squared distances, in about linear time."""
    total, generator = len(views[0]), torch.Generator().manual_seed(0)
    rows = views[0].flatten(1).any(dim=1).nonzero()[:, 0]  # a blank image is like no other
    # A distance and a row share one number, so that sorting breaks ties alike everywhere.
    found = torch.full((total, NEIGHBOURS), FAR * total)
    for view in views:
        points = torch.cat([_coarse(part) for part in view.split(BATCH)])
        trees = range(TREES if len(rows) > LEAF else 1)
        for leaf in (leaf for _ in trees for leaf in _leaves(points, rows, generator)):
            lengths = (own := points[leaf]).square().sum(dim=1)
            squares = (lengths[:, None] + lengths - 2 * own @ own.T).fill_diagonal_(FAR).long()
            new = (squares * total + leaf).topk(min(NEIGHBOURS, len(leaf)), largest=False).values
            both = torch.cat([found[leaf], new], dim=1).sort().values
            again = ((both % total)[:, :, None] == (both % total)[:, None]).tril(-1).any(dim=2)
            found[leaf] = both.where(~again, FAR * total).sort().values[:, :NEIGHBOURS]
    return found // total, found % total


def _standard(small: Tensor) -> Tensor:
    """With one brightness and contrast, as signed bytes."""
    values = small.double()
    values -= values.mean(dim=(1, 2), keepdim=True)
    spread = values.square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
    return (values * CONTRAST / spread.clamp(min=1)).round().clamp(-127, 127).to(torch.int8)


def _upright(images: Tensor) -> Tensor:
    """Flipped and turned to put the light at the lower right, so that turned copies agree."""
    grey, ramp = images.sum(dim=3), torch.arange(-15, 16, 2)
    down, across = ((grey.sum(dim=axis) * ramp).sum(dim=1).view(-1, 1, 1, 1) for axis in (2, 1))
    images = images.where(down >= 0, images.flip(1))
    images = images.where(across >= 0, images.flip(2))
    return images.where(down.abs() >= across.abs(), images.transpose(1, 2))


def _coarse(images: Tensor) -> Tensor:
    """At 8 x 8, which forgives small shifts, and flat."""
    return images.reshape(-1, 8, 2, 8, 2, 3).sum(dim=(2, 4)).div(4).round().flatten(1)


def _leaves(points: Tensor, rows: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Halve the rows along the line between two random ones, until few are left."""
    if len(rows) <= LEAF:
        yield rows
    else:
        first, second = points[rows[torch.randint(len(rows), (2,), generator=generator)]]
        for half in rows[(points[rows] @ (first - second)).argsort(stable=True)].chunk(2):
            yield from _leaves(points, half, generator)
