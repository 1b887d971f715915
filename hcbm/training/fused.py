"""A lone run's step on a CPU, as a few calls of kernels and with no autograd.

A head is so small that PyTorch spends most of a step on dispatch. So its operations are recorded
once, and kernels replay them. ``Team.step`` is the plain twin, and serves every other model.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hcbm.kernels.cpu import head
from hcbm.kernels.cpu.blocks import Pass, Wiring, in_order
from hcbm.kernels.cpu.compiler import Array
from hcbm.kernels.cpu.operation import planned_blocks
from hcbm.kernels.cpu.winograd import COLUMNS, ROWS
from hcbm.models.backbone import Features, FromScratch
from hcbm.models.base import Encoding, Model, Output
from hcbm.models.deep import DeepCNN
from hcbm.training.team import Team, drop


class FusedStep:
    """Takes the steps of a team of one. Raises ``NotImplementedError`` if the kernels cannot.

    The model's code runs only once, on ``inputs``, so it must do the same at every step.
    """

    def __init__(
        self, team: Team, inputs: Any, targets: Tensor | None, labels: Tensor | None
    ) -> None:
        """``targets`` and ``labels`` are the whole split's, or None to leave their loss out."""
        self.model, self.source, self.steps = team.network, team.sources[0], 0
        self.targets = None if targets is None else targets.contiguous().numpy()
        self.labels = None if labels is None else labels.contiguous().numpy()
        sizes = [_padded(p.numel()) + COLUMNS for p in team.parameters]
        starts = dict(zip(team.parameters, accumulate(sizes, initial=0), strict=False))
        network, self.plan = self.model.backbone, None
        if isinstance(network, FromScratch) and isinstance(inputs, Tensor):
            if not _is_covered(network, inputs):
                raise NotImplementedError
            self.plan = plan = _plan(network, self.model.reads == "stages")
            with torch.no_grad():
                inputs = _features(plan, network, inputs)
            for part in _tensors(inputs):
                part.requires_grad_()
        self.tape = tape = _Tape(self.model, self._encoded(inputs), starts)
        self.program = np.array(tape.program, head.OPERATION)
        self.undropped = self.program.copy()
        self.undropped["rate"] = 0
        self.dropped = [op[3] for op in tape.program if op[0] == head.DROPOUT]
        self.tables = np.empty((2, 0, 0), np.float32)

        flat = torch.zeros(4, sum(sizes))
        self.weights, self.grads, self.means, self.squares = flat.numpy()
        views: dict[Tensor, Tensor] = {  # each parameter's weights and gradient
            p: flat[:2, at : at + p.numel()].unflatten(1, p.shape) for p, at in starts.items()
        }
        team.move([weight for weight, _ in views.values()])
        kinds = () if self.plan is None else _parameters(network)
        self.blocks, self.grad_blocks = (
            [[views[p][row].numpy() for p in kind] for kind in kinds] for row in (0, 1)
        )

    def __call__(self, inputs: Any, rows: Tensor, weight: float, lr: float) -> tuple[float, float]:
        """One step. Returns the target's loss and the concepts'."""
        tape, numbers = self.tape, rows.numpy()
        count, done = self._read(inputs, training=True)
        values, grads = self.tables
        grads.fill(0)
        draws = torch.empty(self._draws(count), dtype=torch.int64)
        pieces = draws.random_(-(2**63), None, generator=self.source).numpy().view(np.int16)
        head.forward(self.program, self.weights, values, count, pieces)
        target_loss: Any = 0.0
        concept_loss: Any = 0.0
        if self.targets is not None:
            target_loss = head.cross_entropy(values, grads, *tape.target, self.targets, numbers)
        if self.labels is not None:
            concept_loss = head.binary_cross_entropy(
                values, grads, tape.concepts[0], self.labels, numbers, float(weight)
            )
        head.backward(self.program, self.weights, values, count, pieces, self.grads, grads)
        if done is not None:
            columns = map(tape.inputs.get, range(len(done.outputs)))
            grad_weights, grad_biases = self.grad_blocks
            for total in (*grad_weights, *grad_biases):
                total.fill(0)
            done.backward([at and grads[:count, at] for at in columns], grad_weights, grad_biases)
        self.steps += 1
        head.adam(self.weights, self.grads, self.means, self.squares, self.steps, lr)
        return target_loss, concept_loss

    def predict(self, inputs: Any) -> Output:
        """What the model gives in evaluation mode."""
        count, _ = self._read(inputs, training=False)
        values, pieces = self.tables[0], np.zeros(4 * self._draws(count), np.int16)
        head.forward(self.undropped, self.weights, values, count, pieces)
        target, concepts = (
            torch.from_numpy(values[:count, at : at + width].copy())
            for at, width in (self.tape.target, self.tape.concepts)
        )
        return Output(target, concepts if self.model.has_concepts else None)

    def _read(self, inputs: Any, training: bool) -> tuple[int, Pass | None]:
        """Begin a table of values with a batch's features. Returns their number, and their pass."""
        done, sources = None, list[Array]()
        if self.plan is None:
            sources = [part.numpy() for part in _tensors(self._encoded(inputs))]
        else:
            (weights, biases), pixels = self.blocks, inputs.numpy().transpose(0, 2, 3, 1)
            done = Pass(self.plan, np.ascontiguousarray(pixels), weights, biases, keep=training)
            sources = done.outputs
        count = len(sources[0])
        if self.tables.shape[1] != (rows := -(-count // ROWS) * ROWS):
            self.tables = torch.empty(2, rows, self.tape.width | COLUMNS).numpy()
        self.tables[0].fill(0)
        for index, columns in self.tape.inputs.items():
            self.tables[0, :count, columns] = sources[index].reshape(count, -1)
        return count, done

    def _draws(self, count: int) -> int:
        return sum((count * width + 3) // 4 for width in self.dropped)

    def _encoded(self, inputs: Any) -> Features | Encoding:
        if isinstance(inputs, Tensor):
            return self.model.features_of(inputs)
        if isinstance(inputs, Features | Encoding):
            return inputs
        raise NotImplementedError


def fuse_blocks(network: DeepCNN, stages: bool) -> None:
    """Make the network run all its blocks as one operation on bytes, and skip unread stages."""
    plan = _plan(network, stages)

    def extract(images: Tensor) -> Features:
        if _is_covered(network, images):
            return _features(plan, network, images)
        return DeepCNN.extract(network, images)

    network.extract = extract  # type: ignore[method-assign]


def _is_covered(network: FromScratch, images: Tensor) -> bool:
    return images.is_cpu and images.dtype == torch.uint8 and images.shape[1:] == (3, *network.shape)


def _parameters(network: Any) -> tuple[list[Tensor], list[Tensor]]:
    return [block.weight for block in network.blocks], [block.bias for block in network.blocks]


def _plan(network: Any, stages: bool) -> Wiring:
    """What one of the library's own networks does with bytes."""
    first = len(network.blocks) - (3 if stages else 1)
    if not isinstance(network, DeepCNN):
        return Wiring(2 / 255, -1.0, [in_order(w.shape) for w in _parameters(network)[0]], first)
    blocks: Any = copy.deepcopy(network.blocks).requires_grad_(False)
    places = []
    for block in blocks:  # turning each weight's own number shows where it goes
        block.weight.copy_(torch.arange(block.weight.numel()).view_as(block.weight))
        turned = torch.cat([block.turned(turn) for turn in range(block.turns)])
        places.append(turned.flatten(2).numpy().astype(np.uint32, order="C"))
    return Wiring(2 / 255, -1.0, places, first, normalised=True, summarised=network.pooled)


def _features(plan: Wiring, network: FromScratch, images: Tensor) -> Features:
    outputs = planned_blocks(plan, images.movedim(-3, -1), *_parameters(network))
    features = tuple(output.flatten(1) for output in outputs)
    return Features(features[-1], features if len(features) > 1 else ())


class _Tape(TorchFunctionMode):
    """What a model does from its features to its logits, as a program for the kernels."""

    def __init__(self, model: Model, sources: Features | Encoding, starts: dict[Any, int]) -> None:
        super().__init__()
        self.program: list[tuple[Any, ...]] = []
        self.inputs: dict[int, slice] = {}  # the sources that it reads, by number
        self.width, self._unused = 0, dict(starts)
        self._sources = {source: index for index, source in enumerate(_tensors(sources))}
        self._columns: dict[Tensor, int] = {}
        with self:
            logits, side = model.encode(sources)
            target = model.classify(logits, side)
        self.target = self._find(target), target.shape[1]
        self.concepts = (0, 0) if logits is None else (self._find(logits), logits.shape[1])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is drop:  # which must not draw
            x, [rate], _ = args
            return self._add(head.DROPOUT, [x], x.clone(), rate)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if func is F.linear and all(parameter in self._unused for parameter in args[1:]):
            return self._add(head.LINEAR, args[:1], result, 0, *map(self._unused.pop, args[1:]))
        if func in (F.relu, Tensor.relu, Tensor.sigmoid):
            return self._add(head.SIGMOID if func is Tensor.sigmoid else head.RELU, args, result)
        if func is Tensor.add and not kwargs and all(x.shape == result.shape for x in args):
            return self._add(head.ADD, args, result)
        if func is torch.cat and kwargs == {"dim": -1}:
            return self._add(head.ADD, args[0], result, beside=True)
        raise NotImplementedError

    def _add(
        self, kind: int, sources: Sequence[Tensor], result: Tensor, rate: float = 0,
        weight: int = 0, bias: int = 0, beside: bool = False,
    ) -> Tensor:  # fmt: skip
        at = self._place(result)
        for x in sources:
            sizes = x.shape[1], result.shape[1]
            self.program.append(
                (kind, self._find(x), at, *sizes, weight, bias, x.requires_grad, rate)
            )
            at += x.shape[1] * beside
        return result

    def _place(self, x: Tensor) -> int:
        if x.ndim != 2 or x.dtype != torch.float32:
            raise NotImplementedError
        self._columns[x], self.width = self.width, self.width + _padded(x.shape[1])
        return self._columns[x]

    def _find(self, x: Tensor) -> int:
        if x not in self._columns:
            if x not in self._sources:
                raise NotImplementedError
            at = self._place(x)
            self.inputs[self._sources[x]] = slice(at, at + x.shape[1])
        return self._columns[x]


def _tensors(sources: Features | Encoding) -> list[Tensor]:
    if isinstance(sources, Features):
        return [*(stage for stage in sources.stages if stage is not sources.final), sources.final]
    return [part for part in sources if part is not None]


def _padded(length: int) -> int:
    return -(-length // COLUMNS) * COLUMNS
