"""Files that arrive as bytes give the masks and rows of `overflight map`."""

import pytest

from overflight import Bundle, InputError, map_imagery
from overflight.mapping.serving import map_bytes, map_files
from support.samples import save_image
from support.stub_bundle import create_street_mask, render_mask, write_raster


@pytest.fixture
def input_paths(tmp_path):
    save_image(tmp_path / "photo.png", render_mask(create_street_mask()))
    return [tmp_path / "photo.png", write_raster(tmp_path / "town.tif", render_mask(create_street_mask()))]


@pytest.mark.parametrize("options", [{}, {"resolution": 0.25}, {"bands": "3,2,1"}])
def test_map_files_matches_map_imagery(input_paths, model, tmp_path, options):
    rows = map_imagery(input_paths, tmp_path / "out", model, **options)
    results = map_files([path.read_bytes() for path in input_paths], model, **options)
    for row, (mask, summary) in zip(rows, results, strict=True):
        assert mask == (tmp_path / "out" / row["mask"]).read_bytes()
        assert summary.items() <= row.items() and "buildings_flooded" in summary


def test_map_files_invalid_file_fails_alone(input_paths, model):
    content = input_paths[0].read_bytes()
    results = map_files([b"<VRTDataset/>", content[:60], content], model)
    assert [(bool(mask), row["status"]) for mask, row in results] == [(False, "failed")] * 2 + [(True, "ok")]
    assert map_bytes(content, Bundle(model)) == results[2]


def test_map_files_directory_option_is_refused(model):
    with pytest.raises(InputError, match="buildings applies to a result directory"):
        map_files([], model, buildings="homes.gpkg")
