"""Write a run's model as one ONNX file."""

import copy
import json
import logging
import os
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from hcbm.data.attributes import attributes
from hcbm.models.backbone import ReadyFeatures
from hcbm.models.base import Model
from hcbm.store.run import Run, load_run
from hcbm.support.files import check_file_can_be_written, write_bytes
from hcbm.support.version import __version__

FORMAT = 1


def export(run: Run | str | os.PathLike[str], path: str | os.PathLike[str]) -> Path:
    """Write one ONNX file, from ``images`` to ``target`` and then ``concepts``, as the model gives.

    It takes any number of images, as floats in [0, 1] at the model's own size. Its metadata holds
    the names. A model with a short list has a third output, ``allowed``.
    This needs the extra ``onnx``.

    Args:
        run: A run, its folder or its key.
        path: The file to write.
    """
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise RuntimeError('Exporting needs the extra onnx. In the clone: pip install ".[onnx]"')
    path = check_file_can_be_written("The ONNX file", Path(path).expanduser())
    run = run if isinstance(run, Run) else load_run(run)
    model = copy.deepcopy(run.model).cpu().eval().requires_grad_(False)
    backbone = model.backbone
    assert backbone is not None
    vectors = isinstance(backbone, ReadyFeatures)
    shape = (backbone.sizes.final,) if vectors else (3, *backbone.shape)
    outputs = 1 + model.has_concepts + (model.shortlist is not None)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of its own internals
        program = torch.onnx.export(
            _Tensors(model).eval(),
            (torch.zeros(2, *shape, dtype=torch.float32),),
            input_names=["features" if vectors else "images"],
            output_names=["target", "concepts", "allowed"][:outputs],
            dynamic_shapes=[{0: "N"}],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    about = {
        "format": FORMAT,
        "hcbm": __version__,
        "run": run.key,
        "class_names": run.schema.class_names,
        "concept_names": [concept.name for concept in run.schema.concepts],
        "attributes": [vars(each) for each in attributes(run.schema)],
        "concept_moments": run.schema.concept_moments,
    }
    program.model.metadata_props.update({name: json.dumps(v) for name, v in about.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    write_bytes(path, program.model_proto.SerializeToString())
    return path


class _Tensors(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        target, logits = self.model(images)
        allowed = None if self.model.shortlist is None else self.model.shortlist.allowed(logits)
        return tuple(part for part in (target, logits, allowed) if part is not None)
