"""Address lists, `--people` and the layer options, through `map` on the synthetic town."""

import shapely

from overflight.cli.main import main
from overflight.data.crs import WGS84, reproject_geometry
from overflight.data.tables import read_csv
from support.stub_bundle import render_mask, write_raster
from support.synthetic_town import (
    CLASS_INDICES,
    HOUSES,
    MAIN_STREET,
    SIDE_STREET,
    UTM_CRS,
    create_house_polygon,
    create_town_mask,
    read_features,
    read_totals,
    transform_to_utm,
    write_layer,
)


def run_map(model, mosaic, output_directory, *options):
    assert main(["map", *map(str, (mosaic, "--model", model, "--out", output_directory, *options))]) == 0


def test_map_command_merges_flats_and_adds_up_people(model, mosaic, tmp_path, capsys, caplog):
    rows = [(f"{index} Mühlenstraße", centre, "2", "") for index, centre in enumerate(HOUSES)]
    rows[0] = (*rows[0][:2], "some", "")
    rows += [("Flat A", (430, 295), "3", "dialysis"), ("Flat B", (440, 305), "4", "")]
    points = reproject_geometry(transform_to_utm(shapely.points([row[1] for row in rows])), UTM_CRS, WGS84)
    lines = [f"{row[0]};{point.y};{point.x};{row[2]};{row[3]}\n" for row, point in zip(rows, points, strict=True)]
    path = tmp_path / "homes.csv"
    path.write_text(f"address;latitude;longitude;residents;needs\n{''.join(lines)}99 Weg;;;5;\n", "cp1252")
    roads = write_layer(
        tmp_path / "roads.gpkg",
        [MAIN_STREET, SIDE_STREET, shapely.LineString([(400, 470), (400, 560)])],
        Art=["Straße", "Straße", "Pfad"],
    )
    options = "--buildings", path, "--people", "Residents", "--roads", roads, "--roads-filter", "art!=pfad"
    run_map(model, mosaic, tmp_path / "out", *options)

    totals = read_totals(tmp_path / "out")
    assert (totals["buildings"]["flooded"], totals["buildings"]["cut_off"]) == (2, 6)
    expected_people = {"flooded": 11, "cut_off": 19, "unsure": 0, "dry": 20, "not_seen": 0}
    assert totals["people"] == expected_people | {"buildings_without_value": 1}
    assert totals["layers"]["roads"]["omitted"] == [{"reason": "filter on art", "count": 1, "examples": []}]
    assert max(row["homes_cut_off"] for row in read_features(tmp_path / "out", "roads")) == 6
    output = "".join(capsys.readouterr()) + caplog.text
    assert "99 Weg (line 17)" in output and "0 Mühlenstraße has 'some'" in output
    columns = read_csv(tmp_path / "out/buildings.csv", {"id"}).columns
    assert [columns[name][0] for name in ("address", "address_count", "other_addresses", "people", "needs")] == [
        "8 Mühlenstraße",
        "3",
        "Flat A; Flat B",
        "9",
        "dialysis",
    ]


def test_map_command_submerged_neighbour_is_not_merged_with_dry_house(model, tmp_path):
    mask = create_town_mask()
    mask[420:500, 126:200] = CLASS_INDICES["water"]
    mask[448:472, 98:122] = CLASS_INDICES["building non-flooded"]
    buildings = write_layer(tmp_path / "b.gpkg", shapely.points([(110, 460), (142, 460)]), address=["1", "2"])
    run_map(model, write_raster(tmp_path / "a.tif", render_mask(mask)), tmp_path / "out", "--buildings", buildings)
    states = {row["address"]: row["state"] for row in read_features(tmp_path / "out", "buildings")}
    assert "1" in states and states["2"] == "flooded"


def test_map_command_dissolved_footprints_count_their_address_points(model, mosaic, tmp_path):
    shapes = [shapely.MultiPolygon([*map(create_house_polygon, HOUSES)]), *shapely.points([(365, 300), (365, 316)])]
    buildings = write_layer(tmp_path / "b.gpkg", shapes, address=[None, "1a Weg", "1b Weg"])
    run_map(model, mosaic, tmp_path / "out", "--buildings", buildings)
    rows = read_features(tmp_path / "out", "buildings")
    assert len(rows) == len(HOUSES)
    assert [(row["address"], row["state"], row["address_count"]) for row in rows if row["address"]] == [
        ("1a Weg", "flooded", 2)
    ]
