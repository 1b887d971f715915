"""A ResNet whose weights are fixed, rebuilt for many passes to its images and back on a CPU.

Each BatchNorm is folded into its convolution, and the 3x3 ones use Winograd's method. The last
batch's activations are kept, so that another gradient of the same images needs no forward pass.
The network that it replaces is its plain twin.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils.fusion import fuse_conv_bn_weights

from hcbm.fast.step import VALUES, agree
from hcbm.kernels import dispatch
from hcbm.models.pretrained import STAGE_GRIDS, TimmBackbone
from hcbm.support.machine import torch_threads

aten = torch.ops.aten
Trace = list[Tensor]  # of one image: the pooling's winners, then every ReLU's output


def fold(model: nn.Module) -> bool:
    """Give a model in evaluation mode the folded twin of its ResNet, if the two agree on noise."""
    plain = getattr(model, "backbone", None)
    if type(plain) is not TimmBackbone or not dispatch.enabled() or not _is_plain(plain.network):
        return False
    fast, noise = FoldedBackbone(plain), torch.Generator().manual_seed(0)
    x = torch.randn(1, 3, 32, 32, generator=noise).contiguous(memory_format=torch.channels_last)
    (last, maps), (plain_last, plain_maps) = fast._maps(x), plain._maps(x)
    if agree([last, *maps], [plain_last, *plain_maps[-len(STAGE_GRIDS) :]], VALUES):
        model.backbone = fast
    return is_folded(model)


def is_folded(model: nn.Module) -> bool:
    return isinstance(getattr(model, "backbone", None), FoldedBackbone)


class FoldedBackbone(TimmBackbone):
    """Shares all but ``_maps`` with the backbone that it stands in for."""

    def __init__(self, plain: TimmBackbone) -> None:
        vars(self).update(vars(plain), folded=Folded(plain.network))

    def _maps(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        maps = _Through.apply(x, self.folded)
        return maps[-1], list(maps)


def _is_plain(network: Any) -> bool:
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    kinds = nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity, nn.Sequential, BasicBlock, Bottleneck
    if type(network) is not ResNet:
        return False
    stem: Any = network.conv1
    pool: Any = network.maxpool
    parts = [stem, network.bn1, network.act1, *_stages(network)]
    layers = [layer for part in parts for layer in part.modules()]
    return (
        all(type(layer) in kinds for layer in layers)
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in [*layers, pool])
        and all(p.is_cpu and p.dtype == torch.float32 for p in network.parameters())
        and _geometry(stem) == ((7, 7), (2, 2), (3, 3), (1, 1))
        and isinstance(pool, nn.MaxPool2d)
        and (*_geometry(pool), pool.ceil_mode) == (3, 2, 1, 1, False)
    )


def _stages(network: Any) -> list[Any]:
    return [network.layer1, network.layer2, network.layer3, network.layer4]


def _geometry(layer: Any) -> tuple[Any, ...]:
    return tuple(getattr(layer, n, None) for n in ("kernel_size", "stride", "padding", "dilation"))


class Layer:
    """A convolution and its BatchNorm."""

    def __init__(self, conv: Any, norm: Any) -> None:
        from hcbm.kernels.cpu.wide import Convolution  # Numba is slow to load

        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight, bias = (p.data for p in fuse_conv_bn_weights(conv.weight, conv.bias, *statistics))
        self.weight, self.bias = weight.contiguous(memory_format=torch.channels_last), bias
        self.options = conv.stride, conv.padding, conv.dilation, conv.groups
        self.kernels = None
        even = conv.groups == 1 and conv.in_channels % 16 == conv.out_channels % 16 == 0
        if even and _geometry(conv) == ((3, 3), (1, 1), (1, 1), (1, 1)):
            back = weight.transpose(0, 1).flip(2, 3)
            self.kernels = Convolution(weight, bias), Convolution(back, bias.new_zeros(len(back)))

    def __call__(self, x: Tensor) -> Tensor:
        if self.kernels:
            return self.kernels[0](x)
        return F.conv2d(x, self.weight, self.bias, *self.options)

    def back(self, grad: Tensor, seen: Tensor) -> Tensor:
        """The gradient of its input, of which ``seen`` is one image."""
        if self.kernels:
            return self.kernels[1](grad)
        (*geometry, groups), wanted = self.options, [True, False, False]
        x = _blank(len(grad), *seen.shape)
        return aten.convolution_backward(
            grad, x, self.weight, None, *geometry, False, [0, 0], groups, wanted
        )[0]


class Folded:
    """The stem and the stages, forwards and back."""

    def __init__(self, network: Any) -> None:
        from hcbm.kernels.cpu.wide import StemGradient  # Numba is slow to load

        self.stem = Layer(network.conv1, network.bn1)
        self.stem_gradient = StemGradient(self.stem.weight)
        self.blocks: list[tuple[list[Layer], Layer | None]] = []
        self.ends: list[int] = []  # where in a trace each stage's map is
        for stage in _stages(network):
            for block in stage:
                parts, shortcut = block._modules, block.downsample
                path = [
                    Layer(parts[f"conv{i}"], parts[f"bn{i}"]) for i in "123" if f"bn{i}" in parts
                ]
                self.blocks.append((path, shortcut and Layer(*shortcut[-2:])))
            self.ends.append(1 + sum(len(path) for path, _ in self.blocks))
        self.ends = self.ends[-len(STAGE_GRIDS) :]
        self.images, self.traces = torch.empty(0), list[Trace]()

    def trace(self, x: Tensor) -> list[Trace]:
        """Each image's activations: from the last batch, if that had all these images."""
        if x.shape[1:] == self.images.shape[1:] and len(self.images):
            ours, theirs = (images[..., ::8, ::8].flatten(1) for images in (x, self.images))
            same, rows = (ours[:, None] == theirs).all(-1).max(1)
            if same.all() and torch.equal(x, self.images[rows]):
                return [self.traces[row] for row in rows.tolist()]
        self.images, self.traces = torch.empty(0), []
        self.traces = list(chain(*_shared_out(lambda rows: self.forward(x[rows]), len(x))))
        self.images = x.clone()
        return self.traces

    def forward(self, x: Tensor) -> list[Trace]:
        x, winners = F.max_pool2d(self.stem(x), 3, 2, 1, return_indices=True)
        kept = [winners, x.relu_()]  # which commutes with the pooling
        for path, shortcut in self.blocks:
            for layer in path[:-1]:
                kept.append(layer(kept[-1]).relu_())
            x = path[-1](kept[-1]).add_(shortcut(x) if shortcut else x).relu_()
            kept.append(x)
        return [list(trace) for trace in zip(*kept, strict=True)]

    def backward(self, traces: list[Trace], arriving: dict[int, Tensor], size: Any) -> Tensor:
        """The gradient of images of this ``size``, from those of some places in their traces."""

        def through_relu(grad: Tensor, at: int) -> Tensor:
            for own, trace in zip(grad, traces, strict=True):
                aten.threshold_backward.grad_input(own, trace[at], 0, grad_input=own)
            return grad

        seen, at = traces[0], len(traces[0]) - 1
        grad = _blank(len(traces), *seen[at].shape).zero_()
        for path, shortcut in reversed(self.blocks):
            grad = beside = through_relu(grad.add_(arriving[at]) if at in arriving else grad, at)
            for layer in reversed(path):
                at -= 1
                grad = layer.back(grad, seen[at])
                grad = grad if layer is path[0] else through_relu(grad, at)
            grad.add_(shortcut.back(beside, seen[at]) if shortcut else beside)
        pairs = zip(through_relu(grad, 1), traces, strict=True)
        return _stack([self.stem_gradient(own, trace[0], *size) for own, trace in pairs])


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, network: Folded) -> Any:
        ctx.set_materialize_grads(False)
        ctx.network, ctx.traces, ctx.size = network, network.trace(x.detach()), x.shape[2:]
        return tuple(_stack([trace[end] for trace in ctx.traces]) for end in network.ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        def some(rows: slice) -> Tensor:
            pairs = zip(ctx.network.ends, grads, strict=True)
            arriving = {end: grad[rows].detach() for end, grad in pairs if grad is not None}
            return ctx.network.backward(ctx.traces[rows], arriving, ctx.size)

        return torch.cat(_shared_out(some, len(ctx.traces))), None


def _shared_out(work: Callable[[slice], Any], images: int) -> list[Any]:
    """The kernels use one thread, so each of PyTorch's threads takes some images all the way."""
    threads = min(images, torch.get_num_threads())
    if threads <= 1:
        return [work(slice(None))]
    shares = [slice(i * images // threads, (i + 1) * images // threads) for i in range(threads)]
    with torch_threads(1), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, shares))


def _blank(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, memory_format=torch.channels_last)


def _stack(maps: Sequence[Tensor]) -> Tensor:
    """Channels last."""
    return torch.stack([each.movedim(0, -1) for each in maps]).movedim(-1, 1)
