import json
import pickle
import shutil
import socket
from pathlib import Path

import pytest
import torch
import transformers as hf

import hcbm
from hcbm.models.huggingface import read_config
from hcbm.models.pretrained import blank_backbone, describe, load_backbone

TOKENS = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
TOKENS |= {"image_size": 32, "patch_size": 8, "intermediate_size": 16}
MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.25, 0.4]
MODELS = {
    "dinov2": lambda **more: hf.Dinov2Model(hf.Dinov2Config(**TOKENS | more)),
    "registers": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**TOKENS)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**TOKENS)),
    "pooled vit": lambda: hf.ViTModel(hf.ViTConfig(**TOKENS)),
    "clip": lambda: hf.CLIPModel(hf.CLIPConfig(vision_config=TOKENS, text_config=TOKENS)),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 16], depths=[1, 1, 1])
    ),
    "swin": lambda: hf.SwinForImageClassification(
        hf.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2)
    ),
}


@pytest.fixture
def publish(tmp_path):
    """Save a model as the hub holds one, and give its name."""

    def save(model, folder="model", **changes):
        model.save_pretrained(tmp_path / folder)
        hf.ViTImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained(tmp_path / folder)
        file = tmp_path / folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return str(tmp_path / folder)

    return save


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))


@pytest.mark.parametrize("kind", MODELS)
def test_features_are_the_models_own_and_survive_rebuilding(publish, offline, kind):
    model, images = MODELS[kind]().eval(), torch.rand(2, 3, 32, 32, requires_grad=True)
    name = publish(model)
    assert describe(name) == (name, None if kind in ("dinov2", "registers", "resnet") else 32)
    backbone = load_backbone(name, None, 32, finetune=False)
    pixels = (images - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    out = getattr(model, "vision_model", model.base_model)(pixels)
    own = out.last_hidden_state[:, 0] if "vit" in kind else out.pooler_output.flatten(1)
    features = backbone(images)
    torch.testing.assert_close(features.final, own, atol=1e-4, rtol=1e-4)
    assert len(features.stages) == 3
    assert torch.autograd.grad(features.final, images, torch.rand_like(own))[0].abs().sum() > 0

    shutil.rmtree(name)
    rebuilt = blank_backbone(name, json.loads(json.dumps(backbone.config)), 32, finetune=False)
    rebuilt.network.load_state_dict(backbone.network.state_dict())
    generator = torch.get_rng_state()
    for other in (rebuilt, pickle.loads(pickle.dumps(backbone))):
        torch.testing.assert_close(other(images), features, atol=0, rtol=0)
        assert not any(weight.requires_grad for weight in other.parameters())
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_stage_holds_the_patches_where_they_lie(publish):
    model = hf.Dinov2WithRegistersModel(
        hf.Dinov2WithRegistersConfig(**TOKENS | {"num_hidden_layers": 2})
    )
    backbone = load_backbone(publish(model), "random", 32, False)
    images = torch.zeros(2, 3, 32, 32)
    images[1, :, :8, 24:] = 1
    first, second = backbone(images).stages[0].view(2, 16, 8, 8)  # before any attention
    assert (first != second).any(0).nonzero().tolist() == [[0, 6], [0, 7], [1, 6], [1, 7]]


def test_a_side_that_patches_do_not_tile_loses_no_pixels(publish):
    backbone = load_backbone(publish(MODELS["dinov2"]()), None, 35, False)
    images = torch.rand(1, 3, 35, 35, requires_grad=True)
    backbone(images).final[0, 0].backward()
    assert images.grad.abs().sum(1).min() > 0


@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet"])
def test_weights_come_from_a_file(publish, offline, tmp_path, kind):
    name, other = publish(MODELS[kind]()), MODELS[kind]()
    wrapped = {f"model.{key}": value for key, value in other.state_dict().items()}
    torch.save({"state_dict": wrapped}, tmp_path / "lightning.ckpt")
    for file in (f"{publish(other, 'other')}/model.safetensors", f"{tmp_path}/lightning.ckpt"):
        loaded = load_backbone(name, file, 32, False).network.state_dict()
        torch.testing.assert_close(loaded, other.base_model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 4}, r"no place for encoder\.layer\.3"),
        ({"num_hidden_layers": 2}, r"lacks encoder\.layer\.2"),
        ({"hidden_size": 8}, "another shape for embeddings"),
    ],
)
def test_another_networks_file_is_refused(publish, change, message):
    file = f"{publish(MODELS['dinov2'](**change), 'other')}/model.safetensors"
    with pytest.raises(OSError, match=message):
        load_backbone(publish(MODELS["dinov2"]()), file, 32, False)


def test_code_that_comes_with_a_model_is_never_run(publish, offline, tmp_path):
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    unknown = publish(MODELS["dinov2"](), "unknown", model_type="own", **code)
    known = publish(MODELS["dinov2"](), "known", attn_implementation="someone/kernel", **code)
    for folder in ("unknown", "known"):
        (tmp_path / folder / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(ValueError, match="needs code from the hub"):
        describe(unknown)
    for weights in (None, "random"):
        assert type(load_backbone(known, weights, 32, False).network) is hf.Dinov2Model


def test_what_is_no_image_encoder_is_refused(publish):
    with pytest.raises(ValueError, match="bert is not a plain encoder of RGB images"):
        describe(publish(hf.BertModel(hf.BertConfig(**TOKENS))))
    masked = publish(hf.ViTMAEModel(hf.ViTMAEConfig(**TOKENS)), "masked")
    with pytest.raises(ValueError, match="vit_mae model does not pool"):
        load_backbone(masked, None, 32, False)


def test_timms_models_are_known_by_their_name_on_the_hub():
    assert describe("timm/resnet18.a1_in1k") == ("resnet18.a1_in1k", None)


@pytest.mark.parametrize("finetune", [False, True])
def test_a_stored_run_needs_neither_the_hub_nor_the_store(publish, store, tmp_path, finetune):
    data, model = hcbm.concept_shapes(per_class=5), MODELS["dinov2"]()
    name = publish(model)
    run = hcbm.fit(data, hcbm.Recipe("scm", backbone=name, finetune=finetune, epochs=1))
    shutil.copytree(run.path, tmp_path / "copy")
    for folder in (name, store):
        shutil.rmtree(folder)
    read_config.cache_clear()
    copy = hcbm.load_run(tmp_path / "copy")
    torch.testing.assert_close(copy.model(data.test.images()), copy.predictions, atol=1e-3, rtol=0)
    start, end = model.embeddings.cls_token, copy.model.backbone.network.embeddings.cls_token
    assert torch.equal(start, end) != finetune
    assert len(hcbm.intervene(copy, data)) == len(data.concepts) + 1


@pytest.mark.parametrize("sample", ["dinov2-frozen", "vit-tuned", "clip-frozen"])
def test_a_run_stored_under_transformers_5_0_gives_its_predictions(offline, sample):
    run = hcbm.load_run(Path(__file__).parents[1] / "samples" / "transformers-5.0" / sample)
    number, colour, y, x = torch.meshgrid(*map(torch.arange, (4, 3, 32, 32)), indexing="ij")
    its_test_images = (37 * number + 80 * colour + number * y + 3 * x) % 256 / 255
    torch.testing.assert_close(run.model(its_test_images), run.predictions, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_the_real_dinov2(shared):
    data = hcbm.load(shared / "cub", classes=["Laysan Albatross", "Cardinal"])
    recipe = hcbm.Recipe("cbm_res", backbone="facebook/dinov2-small", image_size=126, views=0)
    run = hcbm.fit(data, recipe, size=10)
    assert run.model.backbone.config["mean"] == [0.485, 0.456, 0.406]
    assert run.metrics["accuracy"] > 0.9
