"""Review decisions, export of edits as labels, and change detection against a baseline."""

from collections import Counter

import numpy as np
import pyogrio
import pytest
import shapely
from rasterio.crs import CRS

from overflight import InputError, ask, map_imagery
from overflight.core.arrays import IGNORE
from overflight.data.masks import read_mask
from overflight.data.vectors import LayerWriter, read_layers
from overflight.importers.importer import ImportOptions, import_dataset
from overflight.situation.labels import read_labels, write_labels
from support.samples import FLOOD_SCHEME
from support.stub_bundle import create_stub_bundle, render_mask, write_raster
from support.synthetic_town import (
    CLASS_INDICES,
    UNCERTAIN_HOUSES,
    create_house_polygon,
    create_shifted_georeference,
    create_town_mask,
    create_uncertain_town_mask,
    read_features,
    read_totals,
    write_layer,
)


def write_review_file(path, decisions):
    return write_layer(path, [*map(create_house_polygon, decisions)], review=list(decisions.values()))


def test_map_imagery_reviews_persist_across_runs_and_models(model, tmp_path):
    mosaic, output_directory = (
        write_raster(tmp_path / "a.tif", render_mask(create_uncertain_town_mask())),
        tmp_path / "out",
    )
    decisions = dict(zip(UNCERTAIN_HOUSES, (" Dry", "flooded", "Not a building"), strict=True))
    map_imagery(mosaic, output_directory, model, review=write_review_file(tmp_path / "r.gpkg", decisions))
    expected = {"flooded": 3, "dry": 9, "unsure": 0, "not_seen": 0, "cut_off": 5}
    reviewed = {
        row["id"]: (row["review"], row["access"])
        for row in read_features(output_directory, "buildings")
        if row["review"]
    }
    assert read_totals(output_directory)["buildings"] == expected and {*reviewed.values()} == {
        ("dry", "open"),
        ("flooded", "unknown"),
    }
    map_imagery(mosaic, output_directory, create_stub_bundle(tmp_path / "blind", rules={"min_area": 1e6}))
    assert {
        row["id"]: (row["review"], row["access"]) for row in read_features(output_directory, "buildings")
    } == reviewed
    map_imagery(mosaic, output_directory, model)
    assert read_totals(output_directory)["buildings"] == expected
    map_imagery(
        mosaic,
        output_directory,
        model,
        review=write_review_file(tmp_path / "r.gpkg", {UNCERTAIN_HOUSES[2]: "undone", UNCERTAIN_HOUSES[1]: "dry"}),
    )
    assert read_totals(output_directory)["buildings"] == {
        "flooded": 2,
        "dry": 10,
        "unsure": 1,
        "not_seen": 0,
        "cut_off": 6,
    }


def test_map_imagery_invalid_review_raises(model, mosaic, tmp_path):
    with pytest.raises(InputError, match=r"--review .*'wet'"):
        map_imagery(
            mosaic, tmp_path / "out", model, review=write_review_file(tmp_path / "r.gpkg", {UNCERTAIN_HOUSES[0]: "wet"})
        )


def create_dry_town_mask():
    mask = create_town_mask()
    for wet, dry in (
        ("water", "grass"),
        ("road flooded", "road non-flooded"),
        ("building flooded", "building non-flooded"),
    ):
        mask[mask == CLASS_INDICES[wet]] = CLASS_INDICES[dry]
    return mask


def test_map_imagery_baseline_gives_change_and_permanent_water(model, tmp_path):
    masks = {"dry": create_dry_town_mask(), "wet": create_town_mask()}
    for mask in masks.values():
        mask[20:80, 20:120] = CLASS_INDICES["water"]
    dry = write_raster(tmp_path / "dry.tif", render_mask(masks["dry"]), **create_shifted_georeference(2, -2))
    wet = write_raster(tmp_path / "wet.tif", render_mask(masks["wet"]))
    map_imagery(dry, tmp_path / "may", model)
    with pytest.raises(InputError, match="without --before"):
        ask(tmp_path / "may", "How many homes are newly flooded?")
    map_imagery(wet, tmp_path / "june", model, before=tmp_path / "may", permanent_water=tmp_path / "may")
    map_imagery(dry, tmp_path / "july", model, before=tmp_path / "june")
    changed, unchanged = {"buildings": 2, "road_m": pytest.approx(45, abs=8)}, {"buildings": 0, "road_m": 0}
    assert read_totals(tmp_path / "june")["change"] == {"newly_flooded": changed, "dry_again": unchanged}
    assert read_totals(tmp_path / "july")["change"] == {"newly_flooded": unchanged, "dry_again": changed}
    assert read_totals(tmp_path / "june")["flood_water_m2"] == pytest.approx(80 * 45 - 2 * 144, rel=0.02)
    assert ask(tmp_path / "july", "How many homes are no longer flooded?").answer == 2


def test_write_labels_only_reviews_and_edits(model, tmp_path):
    mosaic, output_directory = (
        write_raster(tmp_path / "a.tif", render_mask(create_uncertain_town_mask())),
        tmp_path / "out",
    )
    map_imagery(mosaic, output_directory, model)
    with pytest.raises(InputError, match="corrections lie in 0 tiles"):
        write_labels(output_directory, tmp_path / "none")
    decisions = {(60, 165): "flooded", (540, 165): "not a building", (100, 400): "dry"}
    map_imagery(mosaic, output_directory, model, review=write_review_file(tmp_path / "r.gpkg", decisions))
    buildings = next(layer for layer in read_layers(output_directory / "situation.gpkg") if layer.name == "buildings")
    outlines = [row["shape"] for row in read_features(output_directory, "buildings")]
    buildings.fields["state"][shapely.contains_xy(outlines, 435, 300)] = "dry"
    keep_mask = ~shapely.contains_xy(outlines, 435, 450)
    fields = {name: column[keep_mask] for name, column in buildings.fields.items()}
    LayerWriter(output_directory / "situation.gpkg", CRS.from_epsg(4326)).append_features(
        "buildings", "MultiPolygon", buildings.geometries[keep_mask], fields
    )
    assert len(pyogrio.list_layers(output_directory / "situation.gpkg")) > 4
    write_labels(output_directory, tmp_path / "labels")
    labels = np.full(create_town_mask().shape, IGNORE, np.uint8)
    for path in tmp_path.glob("labels/*/masks/*.png"):
        top, left = map(int, path.stem.split()[-2:])
        labels[top : top + 260, left : left + 300] = read_mask(path, FLOOD_SCHEME)
    expected = {(60, 165): "building flooded", (540, 165): "grass", (100, 400): "building non-flooded"}
    expected |= {(435, 300): "building non-flooded", (435, 450): "grass"}
    assert {(x, y): FLOOD_SCHEME.names[labels[y, x]] for x, y in expected} == expected
    assert labels[165, 270] == labels[165, 200] == labels[200, 60] == labels[165, 76] == IGNORE
    assert (labels != IGNORE).sum() == pytest.approx(len(expected) * 24**2, rel=0.1)
    dataset = import_dataset(read_labels, tmp_path / "labels", tmp_path / "set", FLOOD_SCHEME, ImportOptions()).dataset
    assert Counter(sample.split for sample in dataset.samples) == {"train": 2, "val": 1, "test": 1}
    assert not dataset.source_errors
