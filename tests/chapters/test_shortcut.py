import pytest

import hcbm


def test_the_three_test_sets_score_one_run_on_changed_backgrounds(chapter):
    shortcut = chapter("shortcut")
    sets = shortcut.shapes_with(1, per_class=10)
    table = shortcut.scores_on(sets, {"cbm": hcbm.Recipe("cbm", epochs=1)}, None, 0)
    assert table["test"].tolist() == ["kept", "removed", "reversed"]
    [key] = table["key"].unique()
    assert table["accuracy"][0] == pytest.approx(hcbm.load_run(key).metrics["accuracy"])
    assert not set(sets["kept"].test.digests()) & set(sets["reversed"].test.digests())


def test_cbm_skip_has_the_standard_models_settings_as_the_chapter_says():
    chosen = hcbm.best_on_validation(hcbm.recorded("shortcut_settings").rows).set_index("model")
    assert len(chosen.loc[["standard", "cbm_skip"], ["lr", "dropout"]].drop_duplicates()) == 1
