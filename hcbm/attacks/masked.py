"""Algorithm 1 of Opsahl and Antun, for a batch of images. Without its mask it is PGD."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcbm.attacks.success import Outcome, Raw, explanation
from hcbm.fast.folded import is_folded

MOST_COPIES = 64  # in a shared backward pass, which bounds its memory


@dataclass(frozen=True)
class Settings:
    epsilon: float
    alpha: float
    beta: float
    gamma: float | None  # None turns the mask off
    steps: int


def concept_mask(model: nn.Module, x: Tensor, logits: Tensor, step: Tensor, s: Settings) -> Tensor:
    """True at the pixels where ``step`` pushes some sensitive concept's logit towards zero."""
    assert s.gamma is not None
    images, concepts = (logits.abs() <= s.gamma).nonzero(as_tuple=True)
    harmed = torch.zeros_like(x)
    for rows, columns in zip(images.split(len(x)), concepts.split(len(x)), strict=True):
        if len(rows):  # one copy of an image for each of its sensitive concepts
            copies = x[rows].requires_grad_()
            (slope,) = torch.autograd.grad(
                model(copies).concepts.gather(1, columns[:, None]).sum(), copies
            )
            side = logits[rows, columns].sign()[:, None, None, None]
            harmed.index_add_(0, rows, (step[rows] * slope.sign() != side).to(x.dtype))
    return harmed > 0


def step_and_mask(
    model: nn.Module, x: Tensor, labels: Tensor, logits: Tensor, sensitive: Tensor
) -> tuple[Tensor, Tensor]:
    """The step and its ``concept_mask`` from one backward pass, which reads the weights once.

    This repeats the forward pass, so it pays only on a folded ResNet, which remembers its last.
    """
    (rows, columns), count = sensitive.nonzero(as_tuple=True), len(x)
    copies = torch.cat([x, x[rows]]).requires_grad_()
    output = model(copies)
    loss = F.cross_entropy(output.target[:count], labels, reduction="sum")
    total = loss + output.concepts[count:].gather(1, columns[:, None]).sum()
    step, slope = torch.autograd.grad(total, copies)[0].sign_().tensor_split([count])
    harmed = step[rows] * slope != logits[rows, columns].sign()[:, None, None, None]
    return step, torch.zeros_like(x).index_add_(0, rows, harmed.to(x.dtype)) > 0


def descend(model: nn.Module, images: Tensor, labels: Tensor, s: Settings) -> Raw:
    """Attack images that the model gets right, dropping each as it finishes."""
    final, outcomes = images.clone(), torch.full_like(labels, Outcome.OUT_OF_STEPS)
    steps, passes = torch.zeros_like(labels), torch.zeros_like(labels)
    zero_gradient = torch.zeros_like(labels, dtype=torch.bool)
    rows = torch.arange(len(images), device=images.device)  # the images still under attack
    low, high = (images - s.epsilon).clamp(min=0), (images + s.epsilon).clamp(max=1)
    x, original = images, explanation(model, model(images).concepts)

    for t in range(s.steps + 1):
        x = x.detach().requires_grad_()
        output = model(x)
        logits = output.concepts.detach()
        sensitive = logits.abs() <= (-1 if s.gamma is None else s.gamma)
        harmful: Tensor | None
        if is_folded(model) and 0 < sensitive.sum() <= MOST_COPIES:
            step, harmful = step_and_mask(model, x.detach(), labels[rows], logits, sensitive)
        else:
            loss = F.cross_entropy(output.target, labels[rows], reduction="sum")
            step = torch.autograd.grad(loss, x)[0].sign_()
            harmful = concept_mask(model, x.detach(), logits, step, s) if sensitive.any() else None
        x = x.detach()
        passes[rows] += 1 + sensitive.sum(dim=1)
        zero_gradient[rows] |= ~step.flatten(1).any(dim=1)

        # Each rule overrides those above it, so the algorithm's first check comes last.
        outcome = torch.full_like(rows, Outcome.OUT_OF_STEPS if t == s.steps else -1)
        if harmful is not None:
            step = torch.where(harmful, s.beta * step, step)
            outcome[harmful.flatten(1).all(dim=1)] = Outcome.ALL_BETA_MASK
        outcome[output.target.argmax(dim=1) != labels[rows]] = Outcome.SUCCESS
        outcome[(explanation(model, logits) != original[rows]).any(dim=1)] = Outcome.CONCEPT_CHANGED

        if (done := outcome >= 0).any():
            final[rows[done]], outcomes[rows[done]], steps[rows[done]] = x[done], outcome[done], t
            rows, x, step, low, high = (tensor[~done] for tensor in (rows, x, step, low, high))
            if len(rows) == 0:
                break
        x = x.add(step, alpha=s.alpha).clamp_(low, high)
    return Raw(final, outcomes, steps, passes, zero_gradient)
