"""Plan in concept space: values that keep every concept on its side, and change the class."""

from collections.abc import Callable

import torch
from torch import Tensor

from hcbm.attacks.success import Aim
from hcbm.models.base import Model

GAPS = (0.5, 0.5, 0.15, 0.06, 0.01)  # a search for each, whose logits keep this far from zero
WANTED_LEAD, STEPS = 1.0, 50


def plan(model: Model, logits: Tensor, goals: Tensor, aim: Aim) -> tuple[Tensor, Tensor]:
    """For each image and each of its goal classes: planned logits, and how far away they are.

    It finds where the goal leads by most, and then pulls that point towards the image's own.
    The distance is infinite where no plan was found.
    """
    side, own = aim.side[:, None, None], logits.abs()[:, None, None]  # N x goals x searches x k
    gap, goal = logits.new_tensor(GAPS)[:, None], goals[..., None].expand(-1, -1, len(GAPS))
    rows, bounded = torch.arange(len(goals), device=goals.device), model.bottleneck.kind != "logit"
    span = 1 + own if bounded else 2 * own.clamp(min=12)

    def size_at(place: Tensor) -> Tensor:  # a place is from 0 to 1, and even in what the head sees
        return gap + (2 * (0.99999 * place).atanh() if bounded else place * span)

    def lead_at(place: Tensor) -> Tensor:
        values = model.bottleneck(side * size_at(place)).flatten(0, -2)
        return aim.lead(model.conclude(values, None).unflatten(0, goal.shape), goal, rows)

    home = (((own - gap) / 2).tanh() if bounded else (own - gap) / span).clamp(min=0)
    scatter = torch.rand(len(GAPS), logits.shape[1], generator=torch.Generator().manual_seed(0))
    start = scatter.to(logits).expand(*goal.shape, -1).clone()
    start[:, :, 0] = home[:, :, 0]
    place, lowest = _minimise(lambda place: -lead_at(place), start, rate=0.3)
    wanted = (-lowest / 2).clamp(1e-6, WANTED_LEAD)

    def cost(place: Tensor) -> Tensor:
        moved = (span * (place - home).abs()).sum(dim=-1) / span.sum(dim=-1)
        return moved + (1 - lead_at(place) / wanted).relu()

    near, _ = _minimise(cost, place, rate=0.15)
    for candidate in (near, torch.where((near - home).abs() < 0.03, home, near)):
        place = torch.where((lead_at(candidate) > wanted / 2)[..., None], candidate, place)
    size = torch.where(place == home, own.maximum(gap), size_at(place))

    # A plan with little room, at a threshold or in its lead, is hard to hit: it counts as further.
    narrowness = (1 + 1 / (1 + 20 * gap[:, 0])) * (1 + 0.1 / wanted).clamp(max=3)
    distances = ((size - own).norm(dim=-1) + 1) * narrowness
    distance, best = distances.where(lowest < 0, torch.inf).min(dim=2)
    return (side * size).take_along_dim(best[..., None, None], dim=2)[:, :, 0], distance


def _minimise(cost: Callable[[Tensor], Tensor], x: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    """The best point seen in the unit box, and its cost, for many small problems at once."""
    best, lowest, velocity = x, torch.full_like(x[..., 0], torch.inf), torch.zeros_like(x)
    for step in range(STEPS):
        x = x.detach().requires_grad_()
        costs = cost(x)
        (slope,) = torch.autograd.grad(costs.sum(), x)
        x, better = x.detach(), costs.detach() < lowest
        best, lowest = torch.where(better[..., None], x, best), lowest.minimum(costs.detach())
        slope = slope.masked_fill(((x <= 0) & (slope > 0)) | ((x >= 1) & (slope < 0)), 0)
        velocity = 0.5 * velocity + slope / slope.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12)
        x = (x - rate * (1 - step / STEPS) ** 2 * velocity).clamp(0, 1)
    return best, lowest
