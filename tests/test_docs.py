"""The code blocks of the README and the manual run unchanged."""

import re
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest
import synthetic_files

from skconv import recipes

ROOT = Path(__file__).parent.parent
# Maps each page to a function that writes synthetic versions of its input files.
PAGES = {
    "README.md": None,
    "docs/index.md": None,
    "docs/head.md": None,
    "docs/inputs.md": None,
    "docs/labelling.md": None,
    "docs/large-data.md": None,
    "docs/onnx.md": None,
    "docs/plots.md": None,
    "docs/tiles.md": synthetic_files.write_tissue,
    "docs/ufldl.md": synthetic_files.write_stl,
    "docs/maps.md": synthetic_files.write_landsat,
    "docs/segmentation.md": synthetic_files.write_membranes,
}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_a_pages_code_runs(page, tmp_path, short_training, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    if any("import onnxruntime" in block for block in blocks):
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    if write_inputs := PAGES[page]:
        write_inputs(tmp_path)
    # The synthetic files are small, so few filters suffice.
    for recipe in recipes.tiles, recipes.ufldl:
        monkeypatch.setattr(recipe, "__defaults__", (8,))
    matplotlib.use("agg")
    exec("\n".join(blocks), {})
    plt.close("all")
