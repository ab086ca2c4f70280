"""Which features of a published layer are taken, and what the report says about the others."""

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from overflight import InputError
from overflight.data.crs import WGS84
from overflight.data.vectors import LayerWriter
from overflight.situation.user_layers import UserLayer
from overflight.vectorization.permanent_water import PermanentWater
from support.layers import create_footprint, create_line, write_geojson

OVERTURE_ROAD = {"subtype": "road", "class": "residential"}


def write_lines(directory, properties):
    return write_geojson(
        directory / "roads.geojson", [(create_line(index), row) for index, row in enumerate(properties)]
    )


def write_polygons(directory, properties):
    return write_geojson(
        directory / "areas.geojson", [(create_footprint(index), row) for index, row in enumerate(properties)]
    )


def write_geopackage(path, layers):
    writer = LayerWriter(path, WGS84)
    for name, shapes in layers.items():
        writer.append_features(name, "Unknown", shapes, {"name": [name] * len(shapes)})
    return path


@pytest.mark.parametrize(
    ("schema", "roads", "others"),
    [
        (
            "OpenStreetMap",
            [{"highway": "residential"}, {"highway": "service", "access": "no", "emergency": "yes"}],
            [{"power": "line"}, {"railway": "rail"}, {"highway": "construction"}, {"highway": "track", "access": "no"}],
        ),
        ("OpenStreetMap", [{"highway": "['service', 'track']"}], [{"highway": "['residential', 'steps']"}]),
        ("OpenStreetMap", [{"highway": ["primary", "trunk_link"]}], [{"highway": ["footway", "steps"]}]),
        ("OpenStreetMap", [{"tags": {"highway": "primary"}}], [{"tags": {"highway": "path"}}, {"tags": {}}]),
        (
            "OpenStreetMap",
            [{"highway": "service", "other_tags": '"access"=>"private"'}],
            [{"highway": "service", "other_tags": '"motor_vehicle"=>"no"'}],
        ),
        ("OpenStreetMap (Geofabrik)", [{"osm_id": "1", "fclass": "track_grade2"}], [{"osm_id": "2", "fclass": "rail"}]),
        ("OpenStreetMap (BBBike)", [{"osm_id": 1, "type": "tertiary"}], [{"osm_id": 2, "type": "path"}]),
        (
            "Overture",
            [OVERTURE_ROAD | {"access_restrictions": [{"access_type": "denied", "when": {"heading": "backward"}}]}],
            [
                {"subtype": "road", "class": "footway"},
                {"subtype": "rail", "class": "unknown"},
                OVERTURE_ROAD | {"road_flags": [{"values": ["is_under_construction"]}]},
                OVERTURE_ROAD
                | {"access_restrictions": [{"access_type": "denied", "when": {"mode": ["motor_vehicle"]}}]},
            ],
        ),
        ("TIGER", [{"MTFCC": "S1400"}, {"MTFCC": "S1730"}], [{"MTFCC": code} for code in ("S1710", "R1011", "H3010")]),
        (
            "NG911",
            [{"RoadClass": "Local"}, {"RoadClass": "Private"}, {"RoadClass": None}],
            [{"RoadClass": "Walkway/Pedestrian Trail"}, {"RoadClass": "Bike Path or Trail"}, {"RoadClass": "STAIRWAY"}],
        ),
        (None, [{"CLASS": "Residential"}, {"CLASS": "Arterial", "HIGHWAY": "US 59"}], [{"CLASS": "Footpath"}]),
    ],
)
def test_read_roads_takes_only_drivable_features(tmp_path, schema, roads, others):
    layer = UserLayer.read_roads(write_lines(tmp_path, roads + others))
    assert layer.shapes.tolist() == [create_line(index) for index in range(len(roads))]
    assert (layer.report.schema, layer.report.taken, layer.report.omitted.total()) == (schema, len(roads), len(others))


def test_read_roads_parses_bridges_tunnels_and_levels(tmp_path):
    properties = [
        {"bridge": "Nein", "highway": "motorway"},
        {"bridge": "Ja"},
        {"bridge": "viaduct", "layer": "2"},
        {"tunnel": "T", "bridge": "F"},
        {"tunnel": "building_passage"},
        {"bridge": "perhaps", "layer": "roads"},
    ]
    layer = UserLayer.read_roads(write_lines(tmp_path, [{"highway": "primary"} | row for row in properties]))
    assert np.flatnonzero(layer.bridges).tolist() == [1, 2]
    assert np.flatnonzero(layer.tunnels).tolist() == [3, 4]
    assert np.flatnonzero(layer.motorways).tolist() == [0]
    assert layer.levels.tolist() == [0, 1, 2, -1, 0, 0]
    assert ["perhaps" in warning for warning in layer.report.warnings] == [True]


def test_read_roads_overture_rules_cut_line(tmp_path):
    flags = [{"values": ["is_bridge"], "between": [0.2, 0.5]}, {"values": ["is_abandoned"], "between": [0.9, 1]}]
    rules = {"road_flags": flags, "level_rules": [{"value": 2, "between": [0.2, 0.5]}]}
    layer = UserLayer.read_roads(write_lines(tmp_path, [OVERTURE_ROAD | rules]))
    assert shapely.length(layer.shapes) == pytest.approx([0.002, 0.003, 0.004])
    assert (layer.bridges.tolist(), layer.levels.tolist()) == ([False, True, False], [0, 2, 0])


def test_read_roads_repeated_lines_count_once(tmp_path):
    line = create_line(0)
    digitised_again = shapely.LineString([(8.101, 49.500004), (8.105, 49.499997), (8.109, 49.5)])
    features = [(line, {}), (line.reverse(), {}), (digitised_again, {}), (line, {"tunnel": "yes"})]
    layer = UserLayer.read_roads(write_geojson(tmp_path / "roads.geojson", features))
    assert (layer.levels.tolist(), +layer.report.omitted) == ([0, -1], {"duplicate": 2})


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(1, 5), st.booleans()), min_size=1, max_size=6))
def test_read_roads_overlapping_lines_keep_length_of_union(tmp_path_factory, spans):
    vertices = [(8 + index / 1000, 49 + index % 2 / 1000) for index in range(15)]
    lines = [
        shapely.LineString(vertices[start : start + count + 1][:: -1 if reverse else 1])
        for start, count, reverse in spans
    ]
    path = write_geojson(tmp_path_factory.getbasetemp() / "overlapping.geojson", [(line, {}) for line in lines])
    assert shapely.length(UserLayer.read_roads(path).shapes).sum() == pytest.approx(shapely.union_all(lines).length)


def test_read_roads_several_layers_never_takes_railroads(tmp_path):
    layers = {"Railroads": [create_line(0)], "Centerlines": [create_line(1)]}
    report = UserLayer.read_roads(write_geopackage(tmp_path / "county.gpkg", layers)).report
    assert (report.layers, +report.omitted) == (["Centerlines"], {"layer Railroads": 1})
    path = write_geopackage(tmp_path / "other.gpkg", {"North": [create_line(0)], "South": [create_line(1)]})
    with pytest.raises(InputError, match=r"North, South.*--roads-layer"):
        UserLayer.read_roads(path)
    assert UserLayer.read_roads(path, "south").report.layers == ["South"]
    assert UserLayer.read_roads(path, "North, South").fields["name"].tolist() == ["North", "South"]
    with pytest.raises(InputError, match=r"no layer 'east'.*North, South"):
        UserLayer.read_roads(path, "East")


@pytest.mark.parametrize(
    ("attribute_filter", "expected_indices"),
    [
        ("Art=Straße, 'Weg'", [0, 1]),
        ("art != weg; spuren=2", [0]),
        ("highway=path,primary", [0, 1, 2, 3]),
        ("highway!=service", [0, 1, 2]),
    ],
)
def test_read_roads_filter_selects_features(tmp_path, attribute_filter, expected_indices):
    rows = [("Straße", 2, "primary"), ("Weg", 2, "primary"), ("Damm", None, "primary"), ("Pfad", 1, "path")]
    path = write_lines(tmp_path, [dict(zip(("Art", "Spuren", "highway"), row, strict=True)) for row in rows])
    layer = UserLayer.read_roads(path, attribute_filter=attribute_filter)
    assert layer.shapes.tolist() == [create_line(index) for index in expected_indices]
    assert layer.report.omitted.total() == len(rows) - len(expected_indices)


@pytest.mark.parametrize(
    ("attribute_filter", "message"),
    [("sort!=a", r"no field 'sort'\. The fields are: art"), ("art>2", "is invalid"), ("art=b", "filter on art: 1")],
)
def test_read_roads_unusable_filter_raises(tmp_path, attribute_filter, message):
    with pytest.raises(InputError, match=message):
        UserLayer.read_roads(write_lines(tmp_path, [{"art": "a"}]), attribute_filter=attribute_filter)


@pytest.mark.parametrize(
    ("water", "others"),
    [
        ([{"natural": "water"}, {"landuse": "reservoir"}], [{"landuse": "residential"}, {"natural": "wetland"}]),
        ([], [{"other_tags": None, "landuse": "residential"}, {"natural": "water", "intermittent": "yes"}]),
        ([], [{"landuse": "residential"}]),
        ([{"osm_id": 1, "fclass": "water"}], [{"osm_id": 2, "fclass": "wetland"}]),
        ([{"subtype": "lake", "class": "lake"}], [{"subtype": "forest", "class": "wood"}]),
        ([{"MTFCC": "H2030"}], [{"MTFCC": "H2025"}, {"MTFCC": "K2180"}]),
        ([{"FType": 390, "FCode": 39004}], [{"FType": 466, "FCode": 46600}, {"FType": 403, "FCode": 40307}]),
        ([{"Class": "Open Water"}], [{"Class": "Forest"}]),
        ([{"name": "Mill Pond"}, {"type": "oxbow"}], []),
    ],
)
def test_permanent_water_takes_only_water(tmp_path, water, others):
    layer = PermanentWater(write_polygons(tmp_path, water + others))
    assert layer.tree.geometries.tolist() == [create_footprint(index) for index in range(len(water))]
    assert layer.report.omitted.total() == len(others)
    assert bool(layer.report.warnings) == (not water)


def test_permanent_water_several_layers_needs_water_name(tmp_path):
    layers = {name: [create_footprint(index)] for index, name in enumerate(["Lakes", "Rivers", "Flood water", "Parks"])}
    assert PermanentWater(write_geopackage(tmp_path / "a.gpkg", layers)).report.layers == ["Lakes", "Rivers"]
    path = write_geopackage(tmp_path / "b.gpkg", {"Parks": [create_footprint(0)], "Roads": [create_line(0)]})
    with pytest.raises(InputError, match="--permanent-water-layer"):
        PermanentWater(path)


def test_read_buildings_several_layers_prefers_addresses_to_parcels(tmp_path):
    layers = {"Parcels": [create_footprint(0)], "SiteStructureAddressPoint": [create_footprint(0).centroid]}
    assert UserLayer.read_buildings(write_geopackage(tmp_path / "a.gpkg", layers)).report.layers == [*layers][1:]


def test_read_buildings_mixed_extract_takes_only_buildings(tmp_path):
    properties = [{"building": "house"}, {"landuse": "residential"}, {"building": "no"}, {"amenity": "parking"}]
    layer = UserLayer.read_buildings(write_polygons(tmp_path, properties))
    assert (layer.shapes.tolist(), layer.report.omitted.total()) == ([create_footprint(0)], 3)


def test_read_buildings_multipart_feature_gives_several_buildings(tmp_path):
    footprints = [create_footprint(index) for index in range(3)]
    path = write_geojson(tmp_path / "b.geojson", [(shapely.MultiPolygon(footprints), {"residents": 7})])
    layer = UserLayer.read_buildings(path, people_field="residents")
    assert shapely.equals(layer.shapes, footprints).all() and layer.people.tolist() == [2, 3, 2]


def test_read_buildings_invalid_people_values_are_counted_and_named(tmp_path):
    values = ["3", " 2,5 ", None, "two", "1.200", "-999", "1 200"]
    path = write_polygons(
        tmp_path, [{"address": f"{index} Weg", "Residents": text} for index, text in enumerate(values)]
    )
    layer = UserLayer.read_buildings(path, people_field="residents")
    assert layer.people == pytest.approx([3, 2.5, *[np.nan] * 4, 1200], nan_ok=True)
    assert "4 (3 Weg has 'two'; 4 Weg has '1.200'; 5 Weg has '-999'; 2 Weg has '')" in layer.report.warnings[0]
    for field_name, message in (("persons", "The fields are: address, Residents"), ("address", "holds no numbers")):
        with pytest.raises(InputError, match=message):
            UserLayer.read_buildings(path, people_field=field_name)
