"""A CEM's training step and accuracy on CUB's features, beside those of PyTorch Concepts.

    pip install --pre pytorch-concepts==1.0.0a7
    python benchmarks/cem.py path/to/CUB_200_2011

All get the same features, batches, loss and fused Adam, on one thread. At one embedding width
theirs has half of our weights, so it is also run at twice that width.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_concepts import Annotations
from torch_concepts.nn import ConceptEmbeddingModel

import hcbm
from hcbm.analysis.evidence import Cases
from hcbm.data.dataset import Dataset
from hcbm.data.schema import Schema
from hcbm.models.backbone import Features, Sizes
from hcbm.runs.measure import gather
from hcbm.training.assembly import assemble

WIDTH, BATCH, CONCEPT_WEIGHT, RATE = 16, 32, 10, 0.001
Forward = Callable[[Tensor], tuple[Tensor, Tensor]]  # features to class and concept logits


def ours(data: Dataset, sizes: Sizes, seed: int) -> tuple[nn.Module, Forward]:
    model = assemble(hcbm.Recipe("cem", options={"width": WIDTH}), Schema.of(data), seed, sizes)
    return model, lambda features: model(Features(features))


def theirs(
    data: Dataset, sizes: Sizes, seed: int, width: int, plate: bool
) -> tuple[nn.Module, Forward]:
    torch.manual_seed(seed)
    names = [f"c{number}" for number in range(len(data.concepts))]
    counts = [1] * len(names) + [len(data.class_names)]
    labels = Annotations(labels=[*names, "y"], cardinalities=counts)
    model = ConceptEmbeddingModel(sizes.final, labels, "y", embedding_size=width, plate=plate)

    def forward(features: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(query=[*names, "y"], input=features).logits.tensor
        return logits[:, len(names) :], logits[:, : len(names)]

    return model, forward


def train(model: nn.Module, forward: Forward, cases: Cases, epochs: int, seed: int) -> list[float]:
    """Returns each step's seconds."""
    optimiser = torch.optim.Adam(model.parameters(), RATE, fused=True)
    order, seconds = torch.Generator().manual_seed(seed), []
    for _ in range(epochs):
        for rows in torch.randperm(len(cases.targets), generator=order).split(BATCH):
            started = time.perf_counter()
            target, concepts = forward(cases.side[rows])
            loss = F.binary_cross_entropy_with_logits(concepts, cases.concepts[rows])
            optimiser.zero_grad()
            (F.cross_entropy(target, cases.targets[rows]) + CONCEPT_WEIGHT * loss).backward()
            optimiser.step()
            seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cub")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    data = hcbm.load(args.cub, classes=50)
    # PCBM-h's side channel is the backbone's features.
    carrier = hcbm.fit(data, hcbm.Recipe("pcbm_h", backbone="resnet18.a1_in1k", views=0, epochs=1))
    evidence, sizes = gather(carrier, data), carrier.model.backbone.sizes
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    builders = {f"hcbm, width {WIDTH}": ours} | {
        f"PyTorch Concepts, width {width}, plate={plate}": partial(theirs, width=width, plate=plate)
        for width, plate in [(WIDTH, True), (2 * WIDTH, True), (WIDTH, False)]
    }
    print("| CEM | Weights | Step (ms) | Accuracy | Concept accuracy |")
    for name, build in builders.items():
        seconds, scores = [], []
        for seed in range(args.seeds):
            model, forward = build(data, sizes, seed)
            seconds += train(model.train(), forward, evidence.train, args.epochs, seed)
            model.eval()
            with torch.no_grad():
                target, concepts = forward(evidence.test.side)
            right = target.argmax(1) == data.test.targets, (concepts > 0) == data.test.concepts
            scores.append([each.float().mean() for each in right])
        accuracy, concept_accuracy = torch.tensor(scores).mean(dim=0)
        weights = sum(parameter.numel() for parameter in model.parameters())
        print(
            f"| {name} | {weights:,} | {1000 * statistics.median(seconds):.1f} "
            f"| {accuracy:.1%} | {concept_accuracy:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
