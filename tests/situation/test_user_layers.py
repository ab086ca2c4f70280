"""The user's buildings, roads and shelters, on a synthetic town."""

import json

import numpy as np
import pytest
import shapely
from shapely.affinity import translate

from overflight import InputError, map_imagery
from overflight.data.crs import WGS84, reproject_geometry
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
    read_house_states,
    read_totals,
    transform_to_utm,
    write_layer,
)


def to_wgs84(shapes):
    return reproject_geometry(transform_to_utm(np.array(shapes, object)), UTM_CRS, WGS84)


@pytest.mark.parametrize("shift", [(0, 0), (6, 0), (-5, 9)])
def test_map_imagery_shifted_layers_are_aligned_with_attributes(model, mosaic, tmp_path, shift):
    centres = [*HOUSES][1:]
    shapes = [translate(create_house_polygon(centre), *shift) for centre in [*centres, (5000, 5000)]]
    names = [f"=<b>{index}" for index in range(len(shapes))]
    buildings = write_layer(
        tmp_path / "b.gpkg", shapes, name=names, State=["TX"] * len(shapes), ID=np.arange(len(shapes))
    )
    roads = write_layer(
        tmp_path / "r.gpkg", [translate(line, *shift) for line in (MAIN_STREET, SIDE_STREET)], name=["Main", "Lane"]
    )
    map_imagery(mosaic, tmp_path / "out", model, buildings=buildings, roads=roads)
    *aligned, outside, unmapped = read_features(tmp_path / "out", "buildings")
    assert [(row["state"], row["access"]) for row in aligned] == [HOUSES[centre] for centre in centres]
    assert (
        max(
            row["shape"].centroid.distance(shapely.Point(expected_centre))
            for row, expected_centre in zip(aligned, centres, strict=True)
        )
        < 1.5
    )
    assert [(row["name"], row["user_State"], row["user_ID"]) for row in (*aligned, outside)] == [
        (name, "TX", index) for index, name in enumerate(names)
    ]
    assert (outside["state"], outside["access"], outside["source"]) == ("not seen", "unknown", "layer")
    assert (unmapped["source"], unmapped["name"], unmapped["state"]) == ("imagery", None, "dry")
    road_features = read_features(tmp_path / "out", "roads")
    assert [(row["name"], row["homes_cut_off"]) for row in road_features if row["state"] == "flooded"] == [("Lane", 6)]
    assert read_totals(tmp_path / "out")["road_m"]["not_seen"] == pytest.approx(20, abs=5)


def test_map_imagery_submerged_road_and_building_are_flooded(model, tmp_path):
    mask = create_town_mask()
    mask[300:500, 20:250] = CLASS_INDICES["water"]
    roads = write_layer(tmp_path / "r.gpkg", [shapely.LineString([(40, 400), (230, 400)])])
    buildings = write_layer(tmp_path / "b.gpkg", [create_house_polygon((100, 440))])
    map_imagery(
        write_raster(tmp_path / "a.tif", render_mask(mask)), tmp_path / "out", model, roads=roads, buildings=buildings
    )
    assert [(row["state"], round(row["length_m"])) for row in read_features(tmp_path / "out", "roads")] == [
        ("flooded", 95)
    ]
    submerged = read_features(tmp_path / "out", "buildings")[0]
    assert (submerged["state"], submerged["access"]) == ("flooded", "cut off")


@pytest.mark.parametrize(
    ("deck_half_width", "bridge", "state", "access"),
    [
        (7, "no", "dry", "open"),
        (2, "yes", "dry", "open"),
        (0, "yes", "unsure", "unknown"),
        (0, "no", "flooded", "cut off"),
    ],
)
def test_map_imagery_bridge_state_ignores_river(model, tmp_path, deck_half_width, bridge, state, access):
    mask = create_town_mask()
    mask[255:345, 320:480] = CLASS_INDICES["water"]
    mask[255:345, 400 - deck_half_width : 400 + deck_half_width] = CLASS_INDICES["road non-flooded"]
    parts = [shapely.LineString([(400, start), (400, end)]) for start, end in ((200, 250), (250, 350), (350, 470))]
    roads = write_layer(
        tmp_path / "r.gpkg", [MAIN_STREET, *parts], bridge=["no", "no", bridge, "no"], part=np.arange(4)
    )
    map_imagery(write_raster(tmp_path / "a.tif", render_mask(mask)), tmp_path / "out", model, roads=roads)
    bridge_segments = [row for row in read_features(tmp_path / "out", "roads") if row["part"] == 2]
    assert max(bridge_segments, key=lambda row: row["length_m"])["state"] == state
    assert {row["access"] for row in read_features(tmp_path / "out", "buildings") if row["shape"].centroid.y > 380} == {
        access
    }


def test_map_imagery_road_under_trees_is_not_seen(model, tmp_path):
    mask = create_town_mask()
    mask[255:345, 320:480] = CLASS_INDICES["tree"]
    roads = write_layer(tmp_path / "r.gpkg", [MAIN_STREET, SIDE_STREET])
    map_imagery(write_raster(tmp_path / "a.tif", render_mask(mask)), tmp_path / "out", model, roads=roads)
    assert read_totals(tmp_path / "out")["road_m"]["not_seen"] == pytest.approx(45 + 20, abs=8)
    assert read_totals(tmp_path / "out")["access"] == {"open": 7, "unknown": 4, "cut_off": 0}


def test_map_imagery_reachable_shelter_gives_open_access(model, mosaic, tmp_path):
    map_imagery(
        mosaic, tmp_path / "out", model, safe_places=write_layer(tmp_path / "p.gpkg", [shapely.Point(420, 480)])
    )
    assert read_totals(tmp_path / "out")["access"] == {"open": 11, "unknown": 0, "cut_off": 2}


def test_map_imagery_csv_addresses_match_nearest_building(model, mosaic, tmp_path):
    points = to_wgs84([shapely.Point(x + 3, y + 16) for x, y in HOUSES])
    lines = [f"{index} Élan Way,{point.y},{point.x}\r\n" for index, point in enumerate(points)]
    (tmp_path / "homes.csv").write_text("Address,Latitude,Longitude\r\n" + "".join(lines), "utf-8-sig")
    map_imagery(mosaic, tmp_path / "out", model, buildings=tmp_path / "homes.csv")
    assert read_house_states(tmp_path / "out") == HOUSES
    assert read_features(tmp_path / "out", "buildings")[2]["Address"] == "2 Élan Way"


def test_map_imagery_osm_extract_gives_buildings_and_vehicle_roads(model, mosaic, tmp_path):
    ways = [(create_house_polygon(centre).exterior, {"building": "house"}) for centre in HOUSES]
    ways += [(MAIN_STREET, {"highway": "primary", "name": "Main"}), (SIDE_STREET, {"highway": "residential"})]
    ways += [(shapely.LineString([(400, 470), (400, 530)]), {"highway": "footway"})]
    ways += [
        (shapely.box(10, 10, 90, 90).exterior, {"landuse": "grass"}),
        (translate(MAIN_STREET, 0, -150), {"waterway": "ditch"}),
    ]
    nodes, way_elements = {}, []
    for element_id, (line, tags) in enumerate(ways, 1):
        refs = "".join(f'<nd ref="{nodes.setdefault(xy, len(nodes) + 1)}"/>' for xy in to_wgs84([line])[0].coords)
        way_elements.append(
            f'<way id="{element_id}">{refs}' + "".join(f'<tag k="{k}" v="{v}"/>' for k, v in tags.items()) + "</way>"
        )
    points = [f'<node id="{element_id}" lon="{x}" lat="{y}"/>' for (x, y), element_id in nodes.items()]
    extract = tmp_path / "map.osm"
    extract.write_text('<?xml version="1.0"?>\n<osm version="0.6">' + "\n".join(points + way_elements) + "</osm>")
    map_imagery(mosaic, tmp_path / "out", model, buildings=extract, roads=extract)
    assert read_house_states(tmp_path / "out") == HOUSES
    assert {row["highway"] for row in read_features(tmp_path / "out", "roads")} == {"primary", "residential"}


def test_map_imagery_preserves_null_list_and_date_attributes(model, mosaic, tmp_path):
    properties = [{"floors": 2, "uses": ["shop", "home"], "built": "1990-05-01"}, {"floors": None}]
    shapes = to_wgs84([create_house_polygon(centre) for centre in [*HOUSES][:2]])
    geojson_features = [
        {"type": "Feature", "properties": attributes, "geometry": shape.__geo_interface__}
        for attributes, shape in zip(properties, shapes, strict=True)
    ]
    (tmp_path / "b.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": geojson_features}))
    map_imagery(mosaic, tmp_path / "out", model, buildings=tmp_path / "b.geojson", geojson=True)
    written = json.loads((tmp_path / "out/situation.buildings.geojson").read_text())["features"]
    assert [(feature["properties"]["floors"], feature["properties"]["built"]) for feature in written[:3]] == [
        (2, "1990-05-01"),
        (None, None),
        (None, None),
    ]
    assert "shop" in written[0]["properties"]["uses"]


def test_map_imagery_wrong_geometry_type_raises_before_output(model, mosaic, tmp_path):
    with pytest.raises(InputError, match=r"--roads .*b\.gpkg: the file contains no lines"):
        map_imagery(
            mosaic, tmp_path / "out", model, roads=write_layer(tmp_path / "b.gpkg", [create_house_polygon((50, 50))])
        )
    assert not (tmp_path / "out").exists()
