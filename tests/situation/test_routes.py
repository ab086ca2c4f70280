"""`overflight route` on the synthetic town, and its properties on random street grids."""

import json
from xml.etree import ElementTree

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely

from overflight import InputError, map_imagery
from overflight.cli.main import main
from overflight.data.crs import WGS84, reproject_geometry
from overflight.data.vectors import LayerWriter, read_layers
from overflight.mapping.situation_builder import SituationBuilder
from overflight.situation.route_files import write_route
from overflight.situation.routes import Router, find_route
from support.road_scenes import create_line, draw_mask, to_wgs84
from support.stub_bundle import UTM_GEOREFERENCE, render_mask, write_raster
from support.synthetic_town import (
    CLASS_INDICES,
    HOUSES,
    MAIN_STREET,
    SIDE_STREET,
    create_house_polygon,
    create_shifted_georeference,
    create_town_mask,
    read_features,
    read_totals,
    write_layer,
)

ADDRESSES = [f"{index} Main Street" for index in range(1, 8)] + [f"{index} Mühlenweg <b>" for index in range(1, 7)]


def format_position(column, row):
    point = to_wgs84([shapely.Point(column, row)])[0]
    return f"{point.y},{point.x}"


@pytest.fixture(scope="module")
def result(model, tmp_path_factory):
    """The town with its layers, in which trees hide Main Street between the sixth and the seventh house."""
    directory, mask = tmp_path_factory.mktemp("routes"), create_town_mask()
    mask[185:215, 490:520] = CLASS_INDICES["tree"]
    map_imagery(
        write_raster(directory / "town.tif", render_mask(mask)),
        directory / "out",
        model,
        buildings=write_layer(directory / "b.gpkg", list(map(create_house_polygon, HOUSES)), address=ADDRESSES),
        roads=write_layer(directory / "r.gpkg", [MAIN_STREET, SIDE_STREET], name=["Main Street", "Mill Lane"]),
    )
    return directory / "out"


@pytest.mark.parametrize(
    ("arguments", "status", "length_m"),
    [
        (["--to", "2 Main Street"], "dry", 65 + 11.5),
        (["--to", " 2  MAIN St. "], "dry", 65 + 11.5),
        (["--to", format_position(130, 165)], "dry", 65 + 11.5),
        (["--to", format_position(300, 203)], "dry", 150),
        (["--to", format_position(100, 300)], "unverified", 100),
        (["--to", "2 Main Street", "--from", "1 Main Street"], "dry", 35 + 23),
        (["--to", "7 Main Street", "--from", format_position(400, 230)], "unverified", 15 + 64 + 11.5),
        (["--to", "5 Muhlenweg b"], "none", None),
        (["--to", format_position(400, 300)], "none", None),
        (["--to", "-33.86,151.21"], "none", None),
    ],
)
def test_main_route_prints_only_json(result, capsys, arguments, status, length_m):
    assert main(["route", str(result), *arguments, "--json"]) == 0
    route = json.loads(capsys.readouterr().out)
    assert (route["status"], route["length_m"]) == (status, pytest.approx(length_m, abs=8))


def test_find_route_lists_unseen_and_blocking_segments(result):
    roads = {row["id"]: row for row in read_features(result, "roads")}
    [unseen] = find_route(result, "7 Main Street", "1 Main Street").unverified
    assert (unseen.name, unseen.state, unseen.length_m) == ("Main Street", "not seen", pytest.approx(15, abs=3))
    route = find_route(result, ADDRESSES[-1])
    [blocking] = route.blocking
    assert (roads[unseen.id]["state"], roads[blocking.id]["state"], route.line) == ("not seen", "flooded", None)
    assert f"Mill Lane ({blocking.id}): flooded for 4" in route.describe()


def test_find_route_in_memory_matches_stored_and_has_depth(result):
    situation = SituationBuilder(result).compute_situation()
    router = Router.from_situation(situation)
    for place in (*situation.tables["buildings"]["id"][[1, -1]], format_position(100, 300)):
        assert router.find_route(place) == find_route(result, place)
    roads = situation.tables["roads"]
    roads.columns["depth_m"] = np.where(roads["rank"].filled(0) == 1, 0.62, np.nan)
    assert "about 0.6 m deep" in Router.from_situation(situation).find_route(format_position(365, 450)).describe()


def test_find_route_unknown_place_raises_with_remedy(result, tmp_path):
    with pytest.raises(InputError, match="Similar: 2 Main Street"):
        find_route(result, "2 Mian Street")
    with pytest.raises(InputError, match=r"does not name one building.*1 Main Street \(B"):
        find_route(result, "Main Street")
    with pytest.raises(InputError, match="latitude first"):
        find_route(result, "151.21,-33.86")
    with pytest.raises(InputError, match="Run `overflight map`"):
        find_route(tmp_path, "2 Main Street")


@pytest.mark.parametrize(("name", "line_layer"), [("r.gpx", "tracks"), ("r.KML", None), ("r.geojson", None)])
def test_write_route_gdal_reads_line_and_file_is_protected(result, tmp_path, name, line_layer):
    route, path = find_route(result, "7 Main Street", "1 Main Street"), tmp_path / name
    write_route(find_route(result, ADDRESSES[-1]), path)
    if path.suffix != ".geojson":
        assert not list(ElementTree.parse(path).iter("b"))
    write_route(route, path)
    line = shapely.from_wkb(pyogrio.raw.read(path, layer=line_layer)[2][0])
    assert line.hausdorff_distance(route.line) < 1e-6 and route.unverified[0].id in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8").replace("Main", "High"), "utf-8")
    with pytest.raises(InputError, match="not replaced"):
        write_route(route, path)
    with pytest.raises(InputError, match=r"\.gpx, \.kml or \.geojson"):
        write_route(route, tmp_path / "r.shp")


def test_find_route_starts_at_safe_place(model, mosaic, tmp_path):
    shelters = write_layer(
        tmp_path / "s.gpkg", [shapely.Point(420, 480), shapely.Point(350, 330)], name=["School", "Hall"]
    )
    map_imagery(mosaic, tmp_path / "out", model, safe_places=shelters)
    route = find_route(tmp_path / "out", format_position(365, 400))
    assert (route.status, route.start) == ("dry", "School")
    assert find_route(tmp_path / "out", format_position(60, 165), "school").status == "none"
    assert any("Hall is in flood water" in message for message in read_totals(tmp_path / "out")["messages"])


@pytest.mark.parametrize(("water", "status"), [([], "unverified"), ([shapely.box(200, 150, 260, 250)], "none")])
def test_find_route_across_sites_uses_states_of_both(model, mosaic, tmp_path, water, status):
    mask = draw_mask([MAIN_STREET], water, [(400, 165)])
    second = write_raster(tmp_path / "east.tif", render_mask(mask), **create_shifted_georeference(1200, 0))
    roads = write_layer(tmp_path / "r.gpkg", [create_line((-20, 200), (1820, 200))])
    map_imagery([mosaic, second], tmp_path / "out", model, roads=roads)
    route = find_route(tmp_path / "out", format_position(1600, 165), format_position(60, 165))
    assert route.status == status and len(route.blocking) == len(water)
    assert water or sum(segment.length_m for segment in route.unverified) == pytest.approx(300, abs=10)


@pytest.mark.parametrize("layer_crs", ["EPSG:4326", "EPSG:32660"])
def test_map_imagery_across_antimeridian_gives_true_lengths(model, tmp_path, layer_crs):
    crs = rasterio.CRS.from_epsg(32660)
    x, y = reproject_geometry(shapely.Point(180, 30), WGS84, crs).coords[0]
    transform = rasterio.Affine.translation(x - 100, y) @ rasterio.Affine.scale(UTM_GEOREFERENCE["transform"].a, -0.5)
    mosaic = write_raster(tmp_path / "a.tif", render_mask(create_town_mask()), crs=crs, transform=transform)
    lines = shapely.transform([MAIN_STREET, SIDE_STREET], lambda xy: np.column_stack(transform @ (*xy.T,)))
    layer_crs = rasterio.CRS.from_string(layer_crs)
    LayerWriter(tmp_path / "r.gpkg", layer_crs).append_features(
        "roads", "LineString", reproject_geometry(lines, crs, layer_crs), {}
    )
    map_imagery(mosaic, tmp_path / "out", model, roads=tmp_path / "r.gpkg")
    totals = read_totals(tmp_path / "out")
    assert totals["road_m"] == pytest.approx({"flooded": 45, "dry": 390, "unsure": 0, "not_seen": 20}, abs=6)
    assert totals["access"] == {"open": 7, "unknown": 0, "cut_off": 6}
    ends = reproject_geometry(shapely.points([transform @ (column, 165) for column in (60, 540)]), crs, WGS84)
    route = find_route(tmp_path / "out", *(f"{point.y},{point.x}" for point in ends))
    assert route.length_m == pytest.approx(240 + 23, abs=4) and np.abs(route.to_dict()["line"]).max() <= 180


def test_map_imagery_road_ids_survive_review_and_layer(model, mosaic, tmp_path):
    def map_flooded_street(**options):
        map_imagery(mosaic, tmp_path / "out", model, **options)
        roads = read_features(tmp_path / "out", "roads")
        assert len({row["id"] for row in roads}) == len(roads)
        row = min(roads, key=lambda row: row["shape"].distance(shapely.Point(400, 300)))
        return row["id"], row["state"]

    road_id, _ = map_flooded_street()
    assert map_flooded_street(roads=write_layer(tmp_path / "r.gpkg", [MAIN_STREET, SIDE_STREET])) == (
        road_id,
        "flooded",
    )
    (tmp_path / "review.csv").write_text(f"id,review\n{road_id},dry\n")
    assert map_flooded_street(review=tmp_path / "review.csv") == (road_id, "dry")
    assert find_route(tmp_path / "out", format_position(365, 450)).status == "dry"


@pytest.mark.parametrize("seed", range(6))
def test_find_route_random_grid_avoids_flood_and_matches_access(model, tmp_path, seed):
    rng = np.random.default_rng(seed)
    columns, rows = [-30, 90, 230, 370, 510, 630], [-30, 80, 200, 320, 440, 550]
    blocks = [((x, y), (x + 140, y)) for x in range(-50, 600, 140) for y in rows[1:-1]]
    blocks += [((x, y), (x, y + 120)) for x in columns[1:-1] for y in range(-40, 520, 120)]
    roads = [create_line(*block) for block in blocks if rng.random() < 0.6]
    water, trees = (
        shapely.buffer(shapely.points(rng.uniform(0, 560, (count, 2))), rng.uniform(10, max_radius, count))
        for count, max_radius in ((7, 70), (10, 25))
    )
    houses = [(x + 35, y + 35) for x in columns[1:-1] for y in rows[1:-1]]
    mosaic = write_raster(tmp_path / "a.tif", render_mask(draw_mask(roads, water, houses, trees=trees)))
    options = {"roads": write_layer(tmp_path / "r.gpkg", roads)} if seed % 2 else {}
    shelter = write_layer(tmp_path / "s.gpkg", shapely.points(rng.uniform(0, 520, (1, 2))))
    map_imagery(mosaic, tmp_path / "out", model, safe_places=shelter, **options)
    # The margin allows for the rasterised shore, and for the wet fringe that makes a road unsure.
    flood = to_wgs84(
        [(shapely.union_all(water) - shapely.union_all([*trees, *map(create_house_polygon, houses)])).buffer(-5)]
    )[0]
    router = Router.from_directory(tmp_path / "out")
    [layer] = read_layers(tmp_path / "out/situation.gpkg", is_selected="buildings".__eq__)
    assert len(layer.geometries) == len(houses)
    for building_id, access in zip(layer.fields["id"], layer.fields["access"], strict=True):
        route = router.find_route(building_id)
        assert (route.status == "dry") == (access == "open")
        assert route.status == "none" or access != "cut off"
        for candidate in (route, router.find_route(building_id, layer.fields["id"][0])):
            assert (candidate.status == "none") == (candidate.line is None)
            assert candidate.line is None or not candidate.line.intersects(flood)
            assert candidate.status != "dry" or not (candidate.unverified or candidate.blocking)
