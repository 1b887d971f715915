import fractions

import pytest
import timm
import torch
import torchvision

from hcbm.models.pretrained import create_network


@pytest.fixture(scope="module")
def state():
    """A tiny ResNet, with its classifier and with statistics of its own."""
    network = timm.create_model("test_resnet")
    network(torch.rand(2, 3, 32, 32))
    return dict(network.state_dict())


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, name="test_resnet"):
        torch.save(content, tmp_path / "weights.pt")
        return create_network(name, str(tmp_path / "weights.pt")).state_dict()

    return save_and_load


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def without(word, state):
    return {key: value for key, value in state.items() if word not in key}


LAYOUTS = {
    "plain": lambda s: s,
    "another head": lambda s: without("fc.", s) | {"fc.1.weight": torch.ones(3, 512)},
    "a projector": lambda s: s | {"projector.weight": torch.ones(3)},
    "state_dict": lambda s: {"state_dict": s, "epoch": 3},
    "model_state_dict": lambda s: {"model_state_dict": under("module.", s), "epoch": 3},
    "DataParallel": lambda s: under("module.", s),
    "Lightning": lambda s: {"state_dict": under("model.", s) | {"loss.weight": torch.ones(3)}},
    "nested": lambda s: {"state_dict": under("net.module.backbone.", s)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoints_give_exactly_their_weights(load, state, layout):
    loaded = load(LAYOUTS[layout](state))
    torch.testing.assert_close(loaded, without("fc.", state), atol=0, rtol=0)


def test_torchvisions_weights_fit_timms_network(load):
    own = torchvision.models.resnet18().state_dict()
    torch.testing.assert_close(load(own, "resnet18"), without("fc.", own), atol=0, rtol=0)


def test_a_file_may_lack_the_count_of_batches(load, state):
    old = without("num_batches", state)
    torch.testing.assert_close(
        without("num_batches", load(old)), without("fc.", old), atol=0, rtol=0
    )


def test_timm_still_converts_the_layouts_that_it_knows(load):
    own = timm.create_model("test_vit").state_dict()
    flat = own | {"patch_embed.proj.weight": own["patch_embed.proj.weight"].flatten(1)}
    torch.testing.assert_close(load({"model": flat}, "test_vit"), without("head.", own))


@pytest.mark.parametrize("prefix", ["", "model."])
def test_a_deeper_network_is_refused(load, prefix):
    deeper = under(prefix, timm.create_model("test_resnet", layers=[2, 1, 1, 1]).state_dict())
    with pytest.raises(OSError, match=r"no place for layer1\.1\.bn1\.bias and 11 more"):
        load(deeper)


FAULTS = {
    r"lacks bn1\.running_mean and 29 more": lambda s: without("running_", s),
    r"lacks layer4\.0\.conv2\.weight\.": lambda s: without("layer4.0.conv2", s),
    r"mismatch for bn1\.bias.*\[3\].*\[32\]": lambda s: s | {"bn1.bias": torch.ones(3)},
    "under 'student.' and under 'teacher.'": lambda s: under("student.", s) | under("teacher.", s),
    r"none of this network's keys.*\['net'\]": lambda s: {"net": s},
    "holds no weights": lambda s: {},
    "could run code.*save only the state_dict": lambda s: s | {"rate": fractions.Fraction(1, 3)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_file_that_differs_is_refused_with_the_difference(load, state, message):
    with pytest.raises(OSError, match=message):
        load(FAULTS[message](state))
