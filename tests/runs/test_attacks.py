from dataclasses import replace
from functools import wraps
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image

import hcbm
from hcbm.cli import main
from hcbm.runs import attacks as module
from hcbm.runs.attacks import attack_run
from hcbm.support.memory import read

SAMPLES = Path(__file__).parents[1] / "samples"
QUICK = {"method": "planned", "steps": 30}


def test_an_attack_resumes_from_its_stored_parts(fitted, shapes, monkeypatch):
    monkeypatch.setattr(module, "PART_PIXELS", 0)
    run, batches, attack_rows = fitted("cbm_res"), [], module._attack_rows
    monkeypatch.setattr(module, "_attack_rows", lambda *a: batches.append(a) or attack_rows(*a))
    first = attack_run(run, shapes, 16, **QUICK)
    more = attack_run(run, shapes, 24, **QUICK)
    assert len(batches) == 3
    pd.testing.assert_frame_equal(more.table[:16], first.table)

    more.parts[1].write_bytes(more.parts[1].read_bytes()[:-9])
    with pytest.warns(RuntimeWarning, match="damaged, and is redone"):
        pd.testing.assert_frame_equal(attack_run(run, shapes, 24, **QUICK).table, more.table)
    assert len(batches) == 4
    content = bytearray(more.parts[0].read_bytes())
    content[-1] ^= 1
    more.parts[0].write_bytes(content)
    with pytest.warns(RuntimeWarning, match=f"{more.parts[0].name} is damaged"):
        pd.testing.assert_frame_equal(attack_run(run, shapes, 24, **QUICK).table, more.table)
    assert attack_run(run, shapes, 8, **QUICK, epsilon=0.1).key != first.key


def test_a_key_leaves_an_option_out_at_its_first_default_whatever_the_default_is(monkeypatch):
    run, data = hcbm.load_run(SAMPLES / "run-v1"), hcbm.load(SAMPLES / "export-v1")

    def key(**options):
        return attack_run(run, data, 1, steps=0, **options).key

    assert key(method="masked") == key(method="masked", alpha=0.0005) == "757af21aa673f6bf69e5"
    assert key() == key(method="planned") == "309bbb9fa73f6538c8b9"
    monkeypatch.setitem(module.DEFAULTS, "epsilon", 0.1)
    assert key() == key(epsilon=0.1) != key(epsilon=0.4) == "309bbb9fa73f6538c8b9"
    with pytest.raises(ValueError, match="alpha is an option of Algorithm 1"):
        key(alpha=0.0005)


def test_numpy_numbers_and_class_names_find_the_same_attack(fitted, shapes):
    run = fitted("cbm")
    usual = attack_run(run, shapes, 2, steps=1, epsilon=0.25, targets=3)
    options = {"steps": np.int64(1), "epsilon": np.float32(0.25), "targets": shapes.class_names[3]}
    assert attack_run(run, shapes, np.int64(2), **options).parts == usual.parts
    each = attack_run(run, shapes, 2, steps=1, targets=(shapes.test.targets.numpy() + 1) % 10)
    assert len(each.table) == 2


def test_rounding_keeps_saved_images_within_epsilon(fitted, shapes, monkeypatch):
    def brighten(model, images, labels, **options):
        result = hcbm.attack(model, images, labels, steps=0)
        return replace(result, images=(images + 0.03).clamp(max=1), success=labels >= 0)

    monkeypatch.setattr(module, "attack", wraps(hcbm.attack)(brighten))
    monkeypatch.setattr(module, "fooled", lambda *_: True)
    [(row, image)] = attack_run(fitted("cbm"), shapes, 1, epsilon=0.03).images().items()
    assert (image.int() - shapes.test.pixels[row]).max() == 7  # 0.03 is 7.65 levels


@pytest.mark.parametrize("version", [1, 2])
def test_an_attack_of_each_format_opens(store, tmp_path, version):
    run, data = hcbm.load_run(SAMPLES / "run-v1"), hcbm.load(SAMPLES / "export-v1")
    [sample] = (SAMPLES / f"attack-v{version}").glob("*/*.safetensors")
    copy = store / "attacks" / sample.parent.name / sample.name
    copy.parent.mkdir(parents=True)
    copy.write_bytes(sample.read_bytes())
    stored = attack_run(run, data, 1, **QUICK)
    assert stored.parts == [copy]
    assert stored.table["outcome"].tolist() == ["success"]
    before, after = run.model(stored.typical()).target.argmax(dim=1)
    assert before != after

    safetensors.torch.save_file(read(sample), tmp_path / "newer", {"format": "99"})
    with pytest.raises(ValueError, match="upgrade hcbm"):
        read(tmp_path / "newer")


def test_the_command_saves_files_that_still_fool_the_model(fitted, tmp_path, capsys):
    run = fitted("cbm")
    assert main(["attack", str(run.path), "--images", "12", "--out", str(tmp_path / "out")]) == 0
    path = Path(capsys.readouterr().out.splitlines()[-1])
    table = pd.read_csv(path)
    assert len(table) == 12
    won = table.dropna(subset="file")
    assert len(won) >= 6
    assert set(won["certificate"]) == {"attackable"}
    for row in won.to_dict("records"):
        files = [
            path.parent / row["file"].replace("attacked", "original"),
            path.parent / row["file"],
        ]
        pixels = torch.from_numpy(np.stack([np.array(Image.open(file)) for file in files]))
        output = run.model(pixels.permute(0, 3, 1, 2) / 255)
        names = [run.schema.class_names[i] for i in output.target.argmax(dim=1)]
        assert names == [row["class"], row["new_class"]]
        assert torch.equal(*(output.concepts > 0))


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("standard", [], "Standard does not"),
        ("cbm", ["--epsilon", "8"], "[0, 1], not 8"),
        ("cbm", ["--target", "cat"], "--target must be one of"),
        ("cbm", ["--images", "0"], "at least 1, not 0"),
        ("cbm", ["--method", "fgsm"], "not 'fgsm'"),
        ("cbm", [str(SAMPLES / "export-v1")], "differ from these"),
    ],
)
def test_the_command_names_bad_input(fitted, model, arguments, message, tmp_path, capsys):
    run = fitted(model, epochs=1)
    assert main(["attack", str(run.path), *arguments, "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_function_is_stored_under_its_code(fitted, shapes):
    run, calls = fitted("cbm"), []

    def make(share):
        def noise(model, images, labels, epsilon):
            calls.append(len(images))
            return images + share * torch.randn_like(images)

        return noise

    first, again, other = (
        attack_run(run, shapes, 4, method=make(share), epsilon=0.1) for share in (1, 1, 2)
    )
    assert first.key == again.key != other.key
    assert calls == [4, 4]
    summary = first.summary().iloc[0]
    assert (summary["method"], summary["epsilon"], summary["attacked"]) == ("noise", 0.1, 4)
    assert first.table["change"].tolist() == pytest.approx([0.1] * 4, abs=1e-6)
