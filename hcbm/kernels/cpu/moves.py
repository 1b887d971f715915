"""Shifts and flips of square images."""

from hcbm.kernels.cpu.compiler import Array, kernel


@kernel
def move(images: Array, draws: Array, flips: int, shift: int, fill: int, moved: Array) -> None:
    """Fill ``moved`` as :func:`hcbm.training.augment.augment` does. Images are N x H x W x 3."""
    side, moves = images.shape[1], 2 * shift + 1
    for index, draw in enumerate(draws):
        source, target = images[index].flat, moved[index].flat
        top, left = divmod(draw // 8 % moves**2, moves)
        top, left, symmetry = top - shift, left - shift, draw & flips
        down, across = (3, 3 * side) if symmetry & 4 else (3 * side, 3)
        start = (side - 1) * (down * (symmetry & 1) + across * (symmetry >> 1 & 1))
        down, across = -down if symmetry & 1 else down, -across if symmetry & 2 else across
        moved[index] = fill
        for row in range(max(0, -top), min(side, side - top)):
            for column in range(max(0, -left), min(side, side - left)):
                at = 3 * ((row + top) * side + column + left)
                to = start + row * down + column * across
                for channel in range(3):
                    target[to + channel] = source[at + channel]
