"""The figure that runs in a browser must answer as hcbm.explain does."""

import html
import json
import re
import shutil
import subprocess

import pytest

import hcbm

# Picks each image in turn, and flips its concepts one after another.
DRIVER = """
<pre id="log"></pre><script>
const seen = [], all = (type) => [...document.querySelectorAll(`input[type=${type}]`)];
for (const [image, radio] of all("radio").entries()) {
  radio.click();
  for (const box of [null, ...all("checkbox")]) {
    box?.click();
    const said = document.querySelector("output").value;
    seen.push([image, all("checkbox").map((each) => each.checked), said]);
  }
}
document.getElementById("log").textContent = JSON.stringify(seen);
</script>
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_browser_answers_as_explain_does(chapter, fitted, shapes, tmp_path):
    hard = fitted("cbm", regime="independent", bottleneck="hard", head_width=0)
    runs = hard, fitted("cbm_res"), fitted("cbm_res", shortlist=0.1)
    rows, page = [0, 40, 79], tmp_path / "page.html"
    page.write_text(chapter("binds").playground(hard.model, runs[2].model, shapes, rows) + DRIVER)
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *options, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r'<pre id="log">(.*?)</pre>', dom)[1]))
    assert len(seen) == 30

    for number, values, said in seen:
        image, lines = shapes.test.images([rows[number]])[0], said.splitlines()
        told = {n: "yes" if v else "no" for n, v in zip(shapes.concept_names, values, strict=True)}
        for run, line in zip(runs[:2], lines[1:3], strict=True):
            why = hcbm.explain(run, image, corrections=told)
            name, percent = re.fullmatch(r".*: (.*) \((.*)%\)", line).groups()
            assert name == why.prediction
            assert float(percent) == pytest.approx(100 * why.probabilities.max(), abs=0.06)
        why = hcbm.explain(runs[2], image, corrections=told)
        assert lines[3] == f"With the list: {why.prediction}"  # a list of one would claim 100%
        assert lines[4] == f"The list: {', '.join(why.allowed)}"
