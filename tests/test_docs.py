import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from overflight.core.scheme import load_scheme
from overflight.data.masks import read_mask
from overflight.importers.formats.floodnet import read_floodnet
from overflight.importers.formats.mask_directories import read_mask_directories
from support.samples import FLOOD_SCHEME, save_image

CHECKOUT = Path(__file__).parents[1]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])


def test_render_pages_matches_committed_reference():
    for file, text in runpy.run_path(CHECKOUT / "scripts/write_reference.py")["render_pages"]().items():
        assert file.read_text() == text, "run python scripts/write_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_doc_links_resolve_to_file_and_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], file


def test_extending_doc_contains_tested_network():
    code = (CHECKOUT / "tests/support/own_code.py").read_text().partition("\n\n")[2]
    assert code in (CHECKOUT / "docs/extending.md").read_text()


@pytest.mark.parametrize("name", ["floodnet", "flood-area", "dubai", "whdld"])
def test_write_splits_matches_measured_groups(samples_directory, tmp_path, monkeypatch, name):
    monkeypatch.setattr("sys.argv", ["write_splits.py", str(tmp_path)])
    runpy.run_path(CHECKOUT / "scripts/write_splits.py")["main"]()

    def read_groups(directory):
        rows = [line.split(",") for line in (directory / f"{name}-groups.csv").read_text().splitlines()[1:]]
        return {(row[1], frozenset(other[0] for other in rows if other[2] == row[2])) for row in rows}

    assert read_groups(tmp_path) == read_groups(samples_directory)


def test_write_splits_copies_selected_images_in_importable_layouts(tmp_path, monkeypatch):
    script = runpy.run_path(CHECKOUT / "scripts/write_splits.py")
    photo_id = next(row for row in script["iter_split_rows"](script["FLOODNET"]) if row["split"] == "val")["id"]
    tile_id = next(script["iter_whdld_rows"]())["id"]
    for name in (photo_id, "1"):
        save_image(tmp_path / f"floodnet/train/train-org-img/{name}.jpg", np.zeros((1500, 2000, 3), np.uint8))
        save_image(tmp_path / f"floodnet/train/train-label-img/{name}_lab.png", np.full((1500, 2000), 5, np.uint8))
    for name in (tile_id, "wh9999"):
        save_image(tmp_path / f"whdld/Images/{name}.jpg", np.zeros((8, 8, 3), np.uint8))
        save_image(tmp_path / f"whdld/ImagesPNG/{name}.png", np.full((8, 8), 2, np.uint8))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["write_splits.py", "data", "--floodnet", "floodnet", "--whdld", "whdld"])
    script["main"]()
    [entry] = read_floodnet(Path("data/floodnet")).entries
    mask = read_mask("data/floodnet" / entry.mask, FLOOD_SCHEME)
    assert (entry.id, entry.split, mask.shape, set(mask.flat)) == (photo_id, "val", (750, 1000), {5})
    [entry] = read_mask_directories(Path("data/whdld")).entries
    scheme = load_scheme("data/whdld.yaml")
    assert entry.id == tile_id and scheme.names[read_mask("data/whdld" / entry.mask, scheme)[0, 0]] == "road"
