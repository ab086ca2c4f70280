"""The situation of mosaics and tiles of a synthetic town."""

import sqlite3
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
import shapely

from overflight import InputError, map_imagery
from overflight.postprocessing.settings import RepairSettings
from support.samples import LAND_SCHEME
from support.stub_bundle import create_stub_bundle, render_mask, write_raster
from support.synthetic_town import (
    CLASS_INDICES,
    HOUSES,
    create_shifted_georeference,
    create_town_mask,
    read_features,
    read_house_states,
    read_totals,
    write_layer,
)


def test_map_imagery_mosaic_reports_state_and_access(model, mosaic, tmp_path):
    output_directory = tmp_path / "out"
    [row] = map_imagery(mosaic, output_directory, model)
    assert read_house_states(output_directory) == HOUSES and row["placed"]
    actual_totals = read_totals(output_directory)
    assert actual_totals["buildings"] == {"flooded": 2, "dry": 11, "unsure": 0, "not_seen": 0, "cut_off": 6}
    assert actual_totals["inputs"] == {"placed": 1, "not_placed": 0}
    assert actual_totals["road_m"]["flooded"] == pytest.approx(45, abs=5)
    assert actual_totals["road_m"]["dry"] == pytest.approx(390, abs=12)
    assert (
        actual_totals["flood_water_m2"] == pytest.approx(80 * 45 - 2 * 144, rel=0.02)
        and not actual_totals["unsure_water_m2"]
    )
    assert all(shapely.get_num_coordinates(row["shape"]) == 5 for row in read_features(output_directory, "buildings"))
    roads = read_features(output_directory, "roads")
    assert len(roads) == 5 and (roads[0]["state"], roads[0]["rank"], roads[0]["homes_cut_off"]) == ("flooded", 1, 6)
    with rasterio.open(output_directory / "orthophoto.tif") as orthophoto:
        assert np.abs(orthophoto.read().astype(int) - np.moveaxis(render_mask(create_town_mask()), -1, 0)).mean() < 3


def test_write_geopackage_default_styles_cover_all_layers_and_states(model, mosaic, tmp_path):
    map_imagery(mosaic, tmp_path / "out", model)
    with sqlite3.connect(tmp_path / "out/situation.gpkg") as database:
        styles = dict(
            database.execute("select f_table_name, styleQML from layer_styles where useAsDefault order by update_time")
        )
        assert styles.keys() == {name for (name,) in database.execute("select table_name from gpkg_geometry_columns")}
    values = {element.get("value") for element in ElementTree.fromstring(styles["buildings"]).iter("category")}
    assert values == {"flooded", "dry", "unsure", "not seen"}


@pytest.mark.parametrize("overlap", [0, 16])
def test_map_imagery_tiles_match_mosaic_totals(tmp_path, mosaic, overlap):
    model = create_stub_bundle(tmp_path / "blurred", blur=5)
    for top in range(0, 520, 170):
        for left in range(0, 600, 200):
            pixels = render_mask(create_town_mask())[top : top + 170 + overlap, left : left + 200 + overlap]
            write_raster(tmp_path / f"tiles/{top} {left}.tif", pixels, **create_shifted_georeference(left, top))
    rows = map_imagery(tmp_path / "tiles", tmp_path / "joined", model)
    map_imagery(mosaic, tmp_path / "whole", model)
    assert sum(row["buildings_dry"] + row["buildings_flooded"] for row in rows) > len(HOUSES)
    assert read_totals(tmp_path / "joined") == read_totals(tmp_path / "whole") | {
        "inputs": {"placed": 12, "not_placed": 0},
        "flights": [{"from": None, "to": None, "inputs": 12}],
    }


def test_map_imagery_conflicting_mosaics_give_unsure_state(model, mosaic, tmp_path):
    dry = create_town_mask()
    dry[240:360, 300:500] = np.where(
        dry[240:360, 300:500] == CLASS_INDICES["building flooded"],
        CLASS_INDICES["building non-flooded"],
        CLASS_INDICES["grass"],
    )
    map_imagery([mosaic, write_raster(tmp_path / "dry.tif", render_mask(dry))], tmp_path / "out", model)
    assert read_totals(tmp_path / "out")["buildings"] == {
        "flooded": 0,
        "dry": 11,
        "unsure": 2,
        "not_seen": 0,
        "cut_off": 0,
    }


def test_map_imagery_distant_sites_use_separate_grids(model, mosaic, tmp_path):
    distant_mosaic = write_raster(tmp_path / "far.tif", render_mask(create_town_mask()), crs="EPSG:32735")
    map_imagery([mosaic, distant_mosaic], tmp_path / "out", model)
    assert read_totals(tmp_path / "out")["buildings"]["cut_off"] == 12
    assert sorted(path.name for path in tmp_path.glob("out/ortho*")) == ["orthophoto-2.tif", "orthophoto.tif"]


def test_map_imagery_occluded_exits_give_unknown_access(model, tmp_path):
    mask = create_town_mask()
    mask[180:220, 20:45] = mask[180:220, 560:585] = CLASS_INDICES["tree"]
    map_imagery(write_raster(tmp_path / "a.tif", render_mask(mask)), tmp_path / "out", model)
    assert read_totals(tmp_path / "out")["access"] == {"open": 0, "unknown": 7, "cut_off": 6}


def test_map_imagery_repaired_road_gives_unknown_access(tmp_path):
    mask = create_town_mask()
    mask[193:207, 60:76] = mask[193:207, 540:556] = CLASS_INDICES["grass"]
    repair = RepairSettings(road={"closing": 21})
    map_imagery(
        write_raster(tmp_path / "a.tif", render_mask(mask)),
        tmp_path / "out",
        create_stub_bundle(tmp_path / "m", repair=repair),
    )
    building_states = read_house_states(tmp_path / "out")
    assert {building_states[x, 165] for x in (130, 200, 270, 340, 470)} == {("dry", "unknown")}


def test_map_imagery_isolated_water_is_unsure_without_permanent_water(model, tmp_path):
    mask = create_town_mask()
    mask[20:80, 20:120] = mask[400:440, 50:100] = CLASS_INDICES["water"]
    mosaic = write_raster(tmp_path / "a.tif", render_mask(mask))
    map_imagery(mosaic, tmp_path / "out", model)
    before = read_totals(tmp_path / "out")
    assert before["unsure_water_m2"] == pytest.approx(1500 + 500, rel=0.01)
    lake = write_layer(tmp_path / "lake.gpkg", [shapely.box(22, 22, 118, 78)])
    map_imagery(mosaic, tmp_path / "out", model, permanent_water=lake)
    after = read_totals(tmp_path / "out")
    assert after["flood_water_m2"] == pytest.approx(before["flood_water_m2"] - 1500, rel=0.01)
    assert not after["unsure_water_m2"]
    assert [round(row["area_m2"], -1) for row in read_features(tmp_path / "out", "water") if row["permanent"]] == [1500]


def test_map_imagery_edited_geopackage_is_not_overwritten(model, mosaic, tmp_path):
    map_imagery(mosaic, tmp_path / "out", model)
    (tmp_path / "out/situation.gpkg").write_bytes(b"my edits")
    map_imagery(mosaic, tmp_path / "out", model)
    with pytest.raises(InputError, match=r"situation\.gpkg"):
        map_imagery(
            write_raster(tmp_path / "more.tif", render_mask(create_town_mask()), **create_shifted_georeference(900, 0)),
            tmp_path / "out",
            model,
        )
    assert (tmp_path / "out/situation.gpkg").read_bytes() == b"my edits"


def test_map_imagery_rerun_ignores_orthophoto_output(model, mosaic, tmp_path):
    for _ in range(2):
        assert len(map_imagery(tmp_path, tmp_path / "out", model)) == 1


def test_map_imagery_land_cover_model_omits_flood_states(tmp_path):
    mask = np.full((120, 160), LAND_SCHEME.get_kind_indices("other")[0], np.uint8)
    mask[20:50, 20:50], mask[70:80] = (
        LAND_SCHEME.get_kind_indices("building")[0],
        LAND_SCHEME.get_kind_indices("road")[0],
    )
    mosaic = write_raster(tmp_path / "a.tif", render_mask(mask, LAND_SCHEME))
    map_imagery(mosaic, tmp_path / "out", create_stub_bundle(tmp_path / "land", LAND_SCHEME))
    assert read_totals(tmp_path / "out")["buildings"] == {"total": 1} and "flood_water_m2" not in read_totals(
        tmp_path / "out"
    )
    assert "state" not in read_features(tmp_path / "out", "roads")[0]


@pytest.mark.parametrize("class_name", ["water", "tree", "road flooded", "building non-flooded"])
@pytest.mark.parametrize("size_px", [3, 90])
def test_map_imagery_single_class_mosaic_writes_situation(model, tmp_path, class_name, size_px):
    mosaic = write_raster(
        tmp_path / "a.tif", render_mask(np.full((size_px, size_px), CLASS_INDICES[class_name], np.uint8))
    )
    map_imagery(mosaic, tmp_path / "first", model)
    map_imagery(mosaic, tmp_path / "out", model, before=tmp_path / "first", permanent_water=tmp_path / "first")
    assert read_totals(tmp_path / "out")["surveyed_m2"] == pytest.approx(size_px**2 / 4, abs=3)
    assert not read_totals(tmp_path / "out")["access"]["open"]
