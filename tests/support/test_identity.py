import ast
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hcbm
from hcbm.models.architectures import CBMRes
from hcbm.models.backbone import Features, OwnBackbone
from hcbm.support.identity import RELEASED, code_of, library_hashes

SOURCE = '''
import dataclasses, types, hcbm, torch
from torch import nn

SCALE, TABLE, SEEN = 2.0, torch.ones(2), []
CONFIG = types.SimpleNamespace(shift=1)

layers, TEMP = [8], 1.0

class Reverse(torch.autograd.Function):
    @staticmethod
    def backward(ctx, slope):
        return -slope

@dataclasses.dataclass(slots=True)
class Rate:
    value: float
    def __call__(self):
        return self.value * 7

reverse, RATE = Reverse.apply, Rate(0.25)

def squash(x, by=3):
    return x.tanh() / by

class Block(nn.Module):
    def forward(self, x):
        return x + CONFIG.shift

def make(power):
    class Mine(hcbm.Model):
        """A model."""
        label = "First"
        revision = 1

        def read(self, features):  # a comment
            SEEN.append(1)
            return Block()(squash(features.final)) * SCALE

        def grow(self):
            global TEMP
            TEMP *= RATE()
            for width in layers:
                self.layers.append(reverse(width))

        def decide(self, concepts, side):
            return concepts**power @ TABLE

        def loss(self, batch):
            return super().loss(batch) if batch.epoch < 30 else 0
    return Mine

Mine = make(2)
'''
EDITS = [
    ("* SCALE", "/ SCALE"),
    ("2.0", "2.5"),
    ("ones(2)", "zeros(2)"),
    ("shift=1", "shift=2"),
    ("tanh", "sin"),
    ("by=3", "by=4"),
    ("x + CONFIG", "x - CONFIG"),
    ("make(2)", "make(3)"),
    ("[8]", "[64]"),
    ("], 1.0", "], 5.0"),
    ("-slope", "slope"),
    ("0.25", "0.5"),
    ("* 7", "* 8"),
    ("< 30", "< 40"),
    ("revision = 1", "revision = 2"),
]
HARMLESS = [
    ("# a comment", "# another\n\n"),
    ("A model.", "My model."),
    ('"First"', '"Second"'),
    ("def squash(x, by=3):", 'def squash(x: float,   by=3):\n    """Tames it."""'),
    (", []", ", [1, 1]"),
]


@pytest.fixture(params=["file", "no source"])
def hash_of(request, tmp_path):
    def compute(source):
        if request.param == "file":
            (path := tmp_path / f"{len([*tmp_path.iterdir()])}.py").write_text(source)
            return code_of(runpy.run_path(path)["Mine"]).hash
        exec(source, names := {"__name__": "__main__"})
        return code_of(names["Mine"]).hash

    return compute


def test_every_edit_changes_the_hash(hash_of):
    assert all(old in SOURCE for old, _ in EDITS)
    hashes = {hash_of(SOURCE.replace(*edit)) for edit in EDITS} | {hash_of(SOURCE)}
    assert len(hashes) == len(EDITS) + 1


@pytest.mark.parametrize("edit", HARMLESS)
def test_a_comment_does_not(hash_of, edit):
    assert edit[0] in SOURCE
    assert hash_of(SOURCE.replace(*edit)) == hash_of(SOURCE)


def test_a_file_edited_after_import_does_not_lend_its_key_to_the_old_code(tmp_path):
    (path := tmp_path / "mine.py").write_text(SOURCE)
    loaded = runpy.run_path(path)["Mine"]
    path.write_text(SOURCE.replace("tanh", "sigmoid"))
    assert code_of(loaded).hash != code_of(runpy.run_path(path)["Mine"]).hash


def test_a_class_has_one_hash_in_a_script_and_in_a_notebook(tmp_path):
    (path := tmp_path / "mine.py").write_text(source := SOURCE.replace("x.tanh()", "torch.tanh(x)"))
    names = {"__name__": "__main__"}
    for statement in ast.parse(source).body:  # as IPython runs a cell
        exec(compile(ast.Module([statement], []), path, "exec"), names)
    assert code_of(names["Mine"]).hash == code_of(runpy.run_path(path)["Mine"]).hash


def test_an_edited_backbone_does_not_train_on_the_old_features(shapes, monkeypatch):
    recipe = hcbm.Recipe("cbm", backbone=torch.nn.AdaptiveAvgPool2d(1), epochs=1)
    hcbm.fit(shapes, recipe, 5)
    monkeypatch.setattr(
        OwnBackbone, "extract", lambda _, x: Features(x.float().amax(dim=(2, 3)) / x.max())
    )
    run = hcbm.fit(shapes, recipe, 5)
    torch.testing.assert_close(run.model(shapes.test.images()), run.predictions, atol=1e-4, rtol=0)


def test_a_backbones_settings_count_and_its_weights_do_not():
    a, b, c = (code_of(torch.nn.Conv2d(3, 4, 3, stride)).hash for stride in (1, 1, 2))
    assert a == b != c
    layers = [torch.nn.ReLU() for _ in range(2)]
    for number, layer in enumerate(layers):
        layer.hooks = [number]
    assert code_of(layers[0]).hash != code_of(layers[1]).hash


def test_the_library_is_as_released():
    """If an edit changes no number, write the file anew, as ``identity.py`` says."""
    assert library_hashes() == json.loads(RELEASED.read_bytes())


def test_a_patched_built_in_model_trains_again(shapes, monkeypatch):
    recipes = [hcbm.Recipe(model, epochs=1) for model in ("cbm_res", "cbm")]
    first, other = (hcbm.fit(shapes, recipe, 5) for recipe in recipes)
    with monkeypatch.context() as patch:
        patch.setattr(CBMRes, "decide", lambda self, concepts, side: self.readout(side))
        second = hcbm.fit(shapes, recipes[0], 5)
        assert not torch.equal(first.predictions.target, second.predictions.target)
        assert hcbm.fit(shapes, recipes[1], 5).key == other.key
        with pytest.warns(UserWarning, match="has changed since the run"):
            _ = hcbm.load_run(first.key).model
    assert hcbm.fit(shapes, recipes[0], 5).key == first.key


def test_an_edit_to_the_librarys_file_counts_and_a_comment_does_not(tmp_path):
    copy = shutil.copytree(Path(hcbm.__file__).parent, tmp_path / "hcbm") / "models"
    source = (copy / "architectures.py").read_text()
    source = source.replace("relu() + side", "relu() - side").replace("# the trunk ends", "#\n#")
    (copy / "architectures.py").write_text(source)
    code = (
        "from hcbm.support.identity import code_of; import hcbm.models.architectures as a;"
        "print(*code_of(*a.ARCHITECTURES.values()).edited)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split() == [
        b"CBMRes"
    ]


def test_a_measure_follows_weights_that_were_edited_in_memory(fitted, shapes):
    run = fitted("cbm")
    assert hcbm.intervene(run, shapes)["error"][0] < 0.5
    run.model.readout.weight.data.zero_()
    assert hcbm.intervene(run, shapes)["error"][0] == pytest.approx(0.9)
