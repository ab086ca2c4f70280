"""Each vector format, as its usual producers write it."""

import bz2
import gzip
import json
import shutil
import struct
import zipfile

import numpy as np
import pyarrow
import pyogrio
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from rasterio.crs import CRS

from overflight import InputError
from overflight.data import vector_files
from overflight.data.coordinate_tables import parse_coordinate
from overflight.data.crs import WGS84, reproject_geometry
from overflight.data.feature_names import format_feature_name
from overflight.data.tables import read_csv, write_csv
from overflight.data.vector_files import list_layer_files
from overflight.data.vectors import read_layers
from overflight.situation.user_layers import UserLayer
from support.layers import create_footprint, write_geojson

ADDRESSES = ["1 Mühlenstraße", "2 Rue de l\u2019Église"]
FOOTPRINTS = [create_footprint(index) for index in range(2)]
POINTS = shapely.points([(-8.25, 49.5), (-8.125, 49.75)])
CSV_TEXT = "address,latitude,longitude\n{},49.5,-8.25\n{},49.75,-8.125\n".format(*ADDRESSES)


def assert_buildings(path, expected_shapes, expected_names=ADDRESSES):
    layer = UserLayer.read_buildings(path)
    assert shapely.hausdorff_distance(layer.shapes, expected_shapes).max() < 1e-7
    assert [format_feature_name(layer.get_attributes(index)) for index in range(len(layer.shapes))] == expected_names


def write_shapefile(path, wkb_geometries=None, addresses=ADDRESSES, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    geometries = shapely.to_wkb(FOOTPRINTS) if wkb_geometries is None else np.array(wkb_geometries, object)
    pyogrio.raw.write(
        path,
        geometries,
        [np.array(addresses, object)],
        ["address"],
        crs="EPSG:4326",
        geometry_type="Unknown",
        **options,
    )
    return path


@pytest.mark.parametrize(
    "content",
    [
        CSV_TEXT.encode("utf-8"),
        CSV_TEXT.encode("utf-8-sig"),
        CSV_TEXT.replace("\n", "\r\n").encode("cp1252"),
        CSV_TEXT.replace(",", "\t").encode("utf-16"),
        CSV_TEXT.replace(",", ";").replace(".", ",").encode("cp1252"),
        CSV_TEXT.replace("\n", "\r").encode(),
        f"sep=,\nRegister of homes,,\n,,\n{CSV_TEXT},,\n\n".encode(),
        CSV_TEXT.replace("latitude,longitude", " Lat (deg) , LONG ").encode(),
        CSV_TEXT.replace("address", "X,Y,address")
        .replace("\n1", "\n3012000,13760000,1")
        .replace("\n2", "\n5,6,2")
        .encode(),
        CSV_TEXT.replace("49.5,-8.25", "49°30'N,8.25 W").encode(),
    ],
    ids=["utf-8", "bom", "cp1252", "utf-16", "semicolons", "cr", "title", "headings", "xy first", "hemispheres"],
)
def test_read_buildings_csv_variants_give_same_points(tmp_path, content):
    (tmp_path / "homes.csv").write_bytes(content)
    assert_buildings(tmp_path / "homes.csv", POINTS)


def test_read_buildings_rows_without_position_are_counted_and_named(tmp_path):
    (tmp_path / "homes.csv").write_text(f"{CSV_TEXT}3 Weg,,\n4 Weg,n/a,n/a\n5 Weg,0,0\n,495,8\n", "utf-8")
    report = UserLayer.read_buildings(tmp_path / "homes.csv").report
    assert report.to_dict()["omitted"] == [
        {
            "reason": "no valid position",
            "count": 4,
            "examples": ["3 Weg (line 4)", "4 Weg (line 5)", "5 Weg (line 6)", "line 7"],
        }
    ]
    assert "took 2 features, and omitted 4" in report.format_lines()[0]
    assert "4 Weg (line 5)" in report.format_lines()[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("address,town\n1 Weg,Ulm\n", "no coordinate columns.*address, town"),
        ("x,y\n3012000,13760000\n", "x is '3012000'.*prj"),
        ("address,lat,lon\nFlat, 2,49.5,8.1\n", "line 2 has 4 cells"),
        ('address,lat,lon\n"1 Weg,49.5,8.1\n2 Weg,49.5,8.2\n', "not valid CSV"),
        ("", "no coordinate columns"),
    ],
)
def test_read_layers_malformed_csv_names_cause(tmp_path, text, message):
    (tmp_path / "homes.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_layers(tmp_path / "homes.csv")


def test_read_buildings_projected_csv_uses_prj(tmp_path):
    crs = CRS.from_epsg(32629)
    rows = [
        f"{name},{point.x},{point.y}\n"
        for name, point in zip(ADDRESSES, reproject_geometry(POINTS, WGS84, crs), strict=True)
    ]
    (tmp_path / "homes.csv").write_text("address,Easting,Northing\n" + "".join(rows), "utf-8")
    (tmp_path / "homes.prj").write_text(crs.to_wkt())
    assert_buildings(tmp_path / "homes.csv", POINTS)


def test_read_buildings_workbook_skips_sheet_without_coordinates(tmp_path):
    pyogrio.raw.write(tmp_path / "homes.xlsx", None, [np.array(["a"], object)], ["notes"], layer="About")
    columns = [np.array(ADDRESSES, object), shapely.get_y(POINTS), shapely.get_x(POINTS)]
    pyogrio.raw.write(tmp_path / "homes.xlsx", None, columns, ["address", "lat", "lon"], layer="List", append=True)
    assert_buildings(tmp_path / "homes.xlsx", POINTS)


def test_read_buildings_gzipped_csv_prefers_wkt_to_centroid(tmp_path):
    rows = [f'49.5,8.1,{name},"{shape.wkt}"\n' for name, shape in zip(ADDRESSES, FOOTPRINTS, strict=True)]
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(f"latitude,longitude,address,geometry\n{''.join(rows)}".encode()))
    assert_buildings(tmp_path / "b.csv.gz", FOOTPRINTS)


@pytest.mark.parametrize("name", ["part-0.csv.gz", "b.geojsonl.gz"])
def test_read_buildings_gzipped_geojson_lines(tmp_path, name):
    path = write_geojson(tmp_path / "b.json", zip(FOOTPRINTS, ({"address": text} for text in ADDRESSES), strict=True))
    lines = "\n".join(map(json.dumps, json.loads(path.read_text())["features"]))
    (tmp_path / name).write_bytes(gzip.compress(lines.encode()))
    assert_buildings(tmp_path / name, FOOTPRINTS)


def test_read_buildings_zipped_directory_ignores_other_files(tmp_path):
    write_shapefile(tmp_path / "source/export/data/homes.shp")
    write_shapefile(tmp_path / "source/__MACOSX/homes.shp")
    (tmp_path / "source/export/fields.csv").write_text("field,meaning\naddress,where\n")
    (tmp_path / "source/export/metadata.json").write_text('{"year": 2020}')
    assert_buildings(tmp_path / "source", FOOTPRINTS)
    shutil.make_archive(tmp_path / "homes", "zip", tmp_path / "source")
    assert_buildings(tmp_path / "homes.zip", FOOTPRINTS)


@pytest.mark.parametrize("suffix", [".csv.gz", ".zip"])
def test_read_layers_oversized_or_truncated_archive_raises(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"homes{suffix}"
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("homes.csv", CSV_TEXT)
    else:
        path.write_bytes(gzip.compress(CSV_TEXT.encode()))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="unpacks to over"):
        patch.setattr(vector_files, "MAX_UNPACKED_BYTES", 20)
        read_layers(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="could not be unpacked"):
        read_layers(path)


@pytest.mark.parametrize(("encoding", "keeps_cpg"), [("UTF-8", False), ("CP1252", False), ("CP1252", True)])
def test_read_buildings_shapefile_encodings(tmp_path, encoding, keeps_cpg):
    path = write_shapefile(tmp_path / "homes.shp", encoding=encoding)
    if not keeps_cpg:
        path.with_suffix(".cpg").unlink()
    assert_buildings(path, FOOTPRINTS)


def test_read_buildings_shapefile_value_cut_within_character(tmp_path):
    path = write_shapefile(tmp_path / "homes.shp", addresses=["1 Mühlenstraße", "2 Große Straß"], encoding="UTF-8")
    table_path = path.with_suffix(".dbf")
    table_path.write_bytes(table_path.read_bytes().replace(b"Stra\xc3\x9f", b"Stra\xc3 "))
    assert_buildings(path, FOOTPRINTS, ["1 Mühlenstraße", "2 Große Stra"])


def test_read_buildings_multipatch_gives_footprints(tmp_path):
    a, b, c, d = ((*corner, 5.0) for corner in FOOTPRINTS[0].exterior.coords[:4])
    triangles = [struct.pack("<BIII12d", 1, 1017, 1, 4, *np.ravel(ring)) for ring in ((a, b, c, a), (a, c, d, a))]
    floor, roof = (shapely.force_3d(FOOTPRINTS[1], height) for height in (0, 5))
    wall = shapely.Polygon([*floor.exterior.coords[:2], *roof.exterior.coords[1::-1]])
    surfaces = [struct.pack("<BII", 1, 1016, 2) + b"".join(triangles), shapely.MultiPolygon([floor, wall, roof]).wkb]
    assert_buildings(write_shapefile(tmp_path / "b.shp", surfaces, layer_options={"SHPT": "MULTIPATCH"}), FOOTPRINTS)


@pytest.mark.parametrize("epsg", [None, 32632])
def test_read_buildings_geoparquet(tmp_path, epsg):
    crs = CRS.from_epsg(epsg or 4326)
    column = {"encoding": "WKB"} | ({"crs": crs.to_dict(projjson=True)} if epsg else {})
    geometries = shapely.to_wkb(reproject_geometry(np.array(FOOTPRINTS), WGS84, crs))
    table = pyarrow.table(
        {"names": [{"primary": text} for text in ADDRESSES], "num_floors": [2, None], "geom": geometries},
        metadata={"geo": json.dumps({"primary_column": "geom", "columns": {"geom": column}})},
    )
    parquet.write_table(table, tmp_path / "b.parquet")
    assert_buildings(tmp_path / "b.parquet", FOOTPRINTS)
    assert UserLayer.read_buildings(tmp_path / "b.parquet").fields["num_floors"].tolist() == [2, None]


def test_read_buildings_kml_combines_folders(tmp_path):
    names = ["North homes", "South", "Shelters"]
    folders = [
        f"<Folder><name>{folder}</name><Placemark><name>{name}</name>"
        f"<Point><coordinates>{point.x},{point.y},0</coordinates></Point></Placemark></Folder>"
        for folder, name, point in zip(names, [*ADDRESSES, "Hall"], [*POINTS, POINTS[0]], strict=True)
    ]
    path = tmp_path / "homes.kml"
    path.write_text(
        f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{"".join(folders)}</Document></kml>', "utf-8"
    )
    assert_buildings(path, POINTS)
    assert UserLayer.read_buildings(path).report.omitted == {"layer Shelters": 1}


CORNERS = [{"lon": x, "lat": y} for x, y in FOOTPRINTS[0].exterior.coords]
TAGS = {"building": "house", "addr:housenumber": "1", "addr:street": "Mühlenstraße"}
XML_TAGS = "".join(f'<tag k="{key}" v="{value}"/>' for key, value in TAGS.items())
XML_VERTICES = "".join('<nd lat="{lat}" lon="{lon}"/>'.format(**corner) for corner in CORNERS)


def format_osm_way(node_ids, attributes='id="7"'):
    references = "".join(f'<nd ref="{node_id}"/>' for node_id in (*node_ids, node_ids[0]))
    return f"<way {attributes}>{references}{XML_TAGS}</way>"


def format_osm_nodes(node_ids):
    return "".join(
        '<node id="{}" lat="{lat}" lon="{lon}"/>'.format(node_id, **corner)
        for node_id, corner in zip(node_ids, CORNERS, strict=False)
    )


@pytest.mark.parametrize(
    "body",
    [
        format_osm_nodes([-1, -2, -3, -4]) + format_osm_way([-1, -2, -3, -4], 'id="-7" action="modify"'),
        format_osm_way([9, 3, 8, 1]) + format_osm_nodes([9, 3, 8, 1]) * 2,
        format_osm_nodes([1, 2, 3, 4])
        + format_osm_way([1, 2, 3], 'id="6" action="delete"')
        + format_osm_way([1, 2, 3, 4]),
        f'<way id="7">{XML_VERTICES}{XML_TAGS}</way>',
        f'<relation id="7"><member type="way" ref="5" role="outer">{XML_VERTICES}</member>'
        f'<tag k="type" v="multipolygon"/>{XML_TAGS}</relation>',
    ],
    ids=["negative ids", "ways first", "deleted", "out geom", "out geom relation"],
)
def test_read_buildings_josm_and_overpass_xml(tmp_path, body):
    content = f'<?xml version="1.0"?>\n<osm version="0.6"><note>x</note>{body}</osm>'.encode()
    (tmp_path / "map.osm.bz2").write_bytes(bz2.compress(content))
    assert_buildings(tmp_path / "map.osm.bz2", FOOTPRINTS[:1], ADDRESSES[:1])


def test_read_buildings_overpass_json(tmp_path):
    way = {"type": "way", "id": 7, "nodes": [1, 2, 3, 4, 1], "geometry": CORNERS, "tags": TAGS}
    centre = {"type": "way", "id": 8, "center": {"lat": 49.5, "lon": -8.25}, "tags": TAGS}
    (tmp_path / "export.json").write_text(json.dumps({"version": 0.6, "osm3s": {}, "elements": [way, centre]}))
    assert_buildings(tmp_path / "export.json", [POINTS[0], FOOTPRINTS[0]], ADDRESSES[:1] * 2)


def test_list_layer_files_includes_sidecars_only(tmp_path):
    path = write_shapefile(tmp_path / "homes.shp")
    write_shapefile(tmp_path / "homes.old.shp")
    assert {file.name for file in list_layer_files(path)} == {
        f"homes.{suffix}" for suffix in ("shp", "shx", "dbf", "prj", "cpg")
    }
    assert len(list_layer_files(tmp_path)) == 10


@pytest.mark.parametrize(
    ("attributes", "expected_name"),
    [
        ({"name": "Ann Lee", "address": "1 Weg"}, "1 Weg"),
        ({"full_name": "Ann Lee", "phone": "555"}, ""),
        ({"name": "School", "other_tags": '"addr:housenumber"=>"1","addr:street"=>"Weg"'}, "School, 1 Weg"),
        ({"Add_Number": 12, "St_PreDir": "North", "St_Name": "Mill", "St_PosTyp": "Lane"}, "12 North Mill Lane"),
        ({"St_Name": "Mill", "St_PosTyp": "Lane", "FromAddr_L": 1}, "Mill Lane"),
        ({"name": "Mill Lane", "number": 12}, "Mill Lane"),
        ({"FULLNAME": "Mill Ln", "MTFCC": "S1400"}, "Mill Ln"),
        ({"names": '{"primary": "Mill Lane"}'}, "Mill Lane"),
    ],
)
def test_format_feature_name_omits_residents(attributes, expected_name):
    assert format_feature_name(attributes) == expected_name


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.text(st.characters(exclude_categories=("C", "Z")) | st.sampled_from(' ,;"\n')), max_size=4))
def test_write_csv_round_trips_and_marks_non_ascii_text(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    texts = [f"a{text}z" for text in texts]
    write_csv(path, ["id", "text"], [{"id": "-1.5", "text": text} for text in texts])
    assert path.read_bytes().startswith(b"\xef\xbb\xbf") == (not "".join(texts).isascii())
    columns = read_csv(path, {"id"}).columns
    assert (columns["text"].tolist(), columns["id"].tolist()) == (texts, ["-1.5"] * len(texts))


@pytest.mark.parametrize(
    ("text", "expected_degrees"),
    [("S 29° 30.0'", -29.5), ("29°30'36\"E", 29.51), ("\u22123,5", -3.5), ("'-3.5", -3.5), ("2930'", np.nan)],
)
def test_parse_coordinate_accepts_typed_angles(text, expected_degrees):
    assert parse_coordinate(text) == pytest.approx(expected_degrees, nan_ok=True)
