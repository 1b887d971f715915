"""What every backbone gives, and the paper's small convolutional network."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcbm.kernels.dispatch import conv_blocks


class Features(NamedTuple):
    """A backbone's output, flattened: its last features, and three stages for the SCM."""

    final: Tensor
    stages: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Sizes:
    """The lengths of a backbone's ``Features``, and the widths of the layers on top of it."""

    final: int
    stages: tuple[int, ...]
    trunk: int = 256
    standard: int = 256
    skip: int = 128
    scm: int = 256


class Backbone(nn.Module, ABC):
    """Takes RGB images, N x 3 x H x W, as floats in [0, 1] or as bytes, and normalises them."""

    sizes: Sizes
    side: int  # of the square images that it works on

    @abstractmethod
    def frame(self, images: Tensor) -> Tensor:
        """Float images of any size, brought to this backbone's own."""

    @abstractmethod
    def extract(self, images: Tensor) -> Features: ...

    def forward(self, images: Tensor) -> Features:
        if images.shape[-2:] != (self.side, self.side):
            images = self.frame(images if images.is_floating_point() else images / 255)
        return self.extract(images)

    def view(self, image: Tensor) -> Tensor:
        """One image of any size as it is evaluated: H x W x 3 bytes in, side x side x 3 out."""
        framed = self.frame(image.permute(2, 0, 1)[None].float())
        return framed[0].permute(1, 2, 0).round().clamp(0, 255).to(torch.uint8).contiguous()


class FromScratch(Backbone):
    """A network that is small enough to train from random weights, on one thread."""

    side = 64

    def frame(self, images: Tensor) -> Tensor:
        return F.interpolate(images, self.side, mode="bilinear", antialias=True)


class SmallCNN(FromScratch):
    """Three blocks of 3 x 3 convolution, ReLU and 2 x 2 max-pooling."""

    sizes = Sizes(final=2048, stages=(8192, 4096, 2048), trunk=64, standard=32, skip=16, scm=16)

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Conv2d(a, b, 3) for a, b in pairwise((3, 8, 16, 32)))

    def extract(self, images: Tensor) -> Features:
        weights = [block.get_parameter("weight") for block in self.blocks]
        biases = [block.get_parameter("bias") for block in self.blocks]
        scale = 2.0 if images.is_floating_point() else 2 / 255  # mean 0.5 and SD 0.5
        maps = conv_blocks(images.movedim(-3, -1), weights, biases, scale, shift=-1.0)
        stages = tuple(pooled.flatten(-3) for pooled in maps)
        return Features(stages[-1], stages)
