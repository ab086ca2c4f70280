"""`situation.html` and its briefing in Chromium, `buildings.csv` and `situation.kmz`."""

import csv
import json
import re
import shutil
from xml.etree import ElementTree
from zipfile import ZipFile

import pytest
import rasterio
from playwright.sync_api import expect

from overflight import ask, map_imagery
from overflight.data.vectors import read_layers
from overflight.situation.writers.grid import build_grid, format_mgrs
from support.browser_checks import count_pdf_pages, find_low_contrast_elements, is_uncovered, read_displayed_totals
from support.stub_bundle import render_mask, write_raster
from support.synthetic_town import (
    HOUSES,
    MAIN_STREET,
    SIDE_STREET,
    create_house_polygon,
    create_uncertain_town_mask,
    read_features,
    read_totals,
    write_layer,
)

MARKUP = "=</script><img src=x onerror=alert(1)> & <b>\x0b"
INITIAL_TOTALS = {"flooded": 2, "cut_off": 6, "unsure": 3, "not_seen": 0}


def map_town(model, directory, **options):
    mosaic = write_raster(directory / "<i>town.tif", render_mask(create_uncertain_town_mask()))
    homes = write_layer(
        directory / "b.gpkg",
        [*map(create_house_polygon, HOUSES)],
        number=[*map(str, range(13))],
        street=[MARKUP if centre == (365, 300) else "Élan Way" for centre in HOUSES],
        city=["<u>Ur"] * 13,
        phone=[f"555-01{index:02d}" for index in range(13)],
        Medical=["dialysis"] * 13,
    )
    roads = write_layer(
        directory / "r.gpkg",
        [MAIN_STREET, SIDE_STREET],
        name=["Main Street", "Mill Lane"],
        gate_code=["opensesame"] * 2,
    )
    map_imagery(mosaic, directory / "out", model, buildings=homes, roads=roads, **options)
    return directory / "out"


def read_kml(output_directory):
    with ZipFile(output_directory / "situation.kmz") as archive:
        return archive.read("doc.kml").decode()


@pytest.fixture(scope="module")
def output_directory(model, tmp_path_factory):
    return map_town(model, tmp_path_factory.mktemp("page"))


@pytest.fixture
def town_page(output_directory, offline_page):
    offline_page.goto((output_directory / "situation.html").as_uri())
    return offline_page


def open_with_modified_data(page, output_directory, directory, modify_data):
    """Open a copy of the page in `output_directory`, after `modify_data` has changed its JSON data in place."""
    start, text, end = re.fullmatch(
        r'(.*type="application/json">)(.*?)(</script>.*)', (output_directory / "situation.html").read_text(), re.DOTALL
    ).groups()
    modify_data(data := json.loads(text))
    (directory / "modified.html").write_text(start + json.dumps(data).replace("<", "\\u003c") + end)
    page.goto((directory / "modified.html").as_uri())


@pytest.mark.parametrize("width", [1280, 390])
def test_write_page_standalone_copy_matches_other_outputs(output_directory, offline_page, tmp_path, width):
    offline_page.set_viewport_size({"width": width, "height": 800})
    offline_page.goto(shutil.copy(output_directory / "situation.html", tmp_path / "sent.html").as_uri())
    totals = read_totals(output_directory)
    assert read_displayed_totals(offline_page) == INITIAL_TOTALS
    assert totals["buildings"] == INITIAL_TOTALS | {"dry": 8}
    assert ask(output_directory, "How many homes are flooded?").answer == INITIAL_TOTALS["flooded"]
    assert f"{totals['road_m']['flooded']:.0f} m of road under water" in offline_page.inner_text("#totals")
    assert f"{totals['access']['unknown']} more with unknown access" in offline_page.inner_text("#totals li >> nth=1")
    assert offline_page.evaluate("document.documentElement.scrollWidth") <= width
    basemap = offline_page.locator(".leaflet-image-layer")
    assert basemap.evaluate("image => image.decode().then(() => image.naturalWidth)") == 600
    assert "Flood water" in offline_page.inner_text("#legend")


def test_write_page_list_is_sorted_by_urgency_and_escaped(town_page):
    entries = town_page.locator("#list button")
    assert re.match(r"Mill Lane\s+\d+ m under water · cuts off 6 homes", entries.first.inner_text())
    assert "<img src=x" in entries.nth(1).inner_text() and "<U>Ur" in town_page.inner_text("#title")
    assert not town_page.locator("b, i, u").count()
    town_page.fill("#search", "elan way 12")
    initial_scale = town_page.inner_text(".leaflet-control-scale")
    town_page.get_by_role("button", name="12 Élan Way").click()
    assert town_page.inner_text("#selected-name") == "12 Élan Way" and "<i>town.tif" in town_page.inner_text("#facts")
    assert town_page.locator("#chip").evaluate("image => image.decode().then(() => image.naturalWidth)") == 240
    assert town_page.inner_text(".leaflet-control-scale") != initial_scale
    town_page.click("#enlarge")
    expect(town_page.locator("#photo-map img")).to_be_visible()


def test_write_situation_files_omit_private_attributes(output_directory):
    for text in ((output_directory / "situation.html").read_text(), read_kml(output_directory)):
        assert "Mill Lane" in text and not re.search("555-01|dialysis|opensesame", text)
    assert "dialysis" in (output_directory / "buildings.csv").read_text()
    assert {row["Medical"] for row in read_features(output_directory, "buildings")} == {"dialysis"}


def test_write_situation_files_show_named_fields_incident_and_author(model, offline_page, tmp_path):
    out = map_town(model, tmp_path, show_fields="medical", incident="<b>June flood", author="Duty <i>analyst")
    for text in ((out / "situation.html").read_text(), read_kml(out)):
        assert "dialysis" in text and "555-01" not in text
    offline_page.goto((out / "situation.html").as_uri())
    offline_page.fill("#search", "dialysis")
    offline_page.keyboard.press("Enter")
    assert "dialysis" in offline_page.inner_text("#facts")
    offline_page.pdf()
    assert offline_page.text_content("#briefing h1") == "<b>June flood"
    assert re.match(
        r"Prepared by Duty <i>analyst · Issued \d+ \w+ \d{4}", offline_page.text_content("#briefing-byline")
    )


def test_write_page_lists_unsure_water_with_next_step(town_page):
    town_page.select_option("#filter", "Unsure water")
    assert town_page.locator("#list button", has_text="map again with --permanent-water").count() == 3


def test_write_page_shows_depth_people_pins_warnings_and_ages(output_directory, offline_page, tmp_path):
    def add_fields(data):
        home = next(row for row in data["features"] if row["kind"] == "building" and row["state"] == "flooded")
        home |= {"depth_m": 0.8, "depth_low_m": 0.5, "depth_high_m": 1.2, "people": 4, "seen_at": "2026-06-01T09:00:00"}
        data["survey"][0]["seen_at"] = home["seen_at"]
        pin = {"image": "<b>a.jpg", "latitude": home["latitude"], "longitude": home["longitude"], "flooded": True}
        times = home["seen_at"], "2026-06-03T09:00:00"
        data["totals"] |= {
            "people": {"flooded": 4},
            "pins": [pin],
            "left_out": [{"image": pin["image"], "reason": "it looks towards the horizon"}],
            "messages": ["<b>A warning"],
            "flights": [{"from": time, "to": time, "inputs": 1} for time in times],
        }

    open_with_modified_data(offline_page, output_directory, tmp_path, add_fields)
    assert "0.8 m deep (0.5 to 1.2) · 4 people · last seen 1 Jun 2026" in offline_page.inner_text("#list")
    assert "4 people" in offline_page.inner_text("#totals") and "1 Jun 2026" in offline_page.inner_text(
        ".age-label span"
    )
    assert "1 of them shows flooding" in offline_page.inner_text("#notices")
    assert offline_page.locator(".marker.pin.flooded").count() == 1
    offline_page.get_by_role("button", name="Read 1 warning").click()
    assert all(text in offline_page.inner_text("#sources") for text in ("<b>A warning", "b.gpkg", "3 Jun 2026"))


def test_write_page_double_click_makes_one_decision(town_page):
    town_page.click("#start-review")
    town_page.dblclick("[data-review=dry]")
    assert read_displayed_totals(town_page)["unsure"] == 2


@pytest.mark.parametrize("address", ["4 Oxford Road", "dover road", "Fox Drive", "new ford"])
def test_write_page_typed_address_changes_no_state(town_page, address):
    town_page.locator("#list button").nth(1).click()
    town_page.keyboard.type(address)
    assert town_page.input_value("#search") == address and read_displayed_totals(town_page) == INITIAL_TOTALS


def test_write_page_undo_reverts_last_decision(town_page):
    town_page.click("#start-review")
    first_name = town_page.inner_text("#selected-name")
    town_page.keyboard.press("f")
    assert town_page.inner_text("#selected-name") != first_name and read_displayed_totals(town_page)["flooded"] == 3
    town_page.keyboard.press("u")
    assert town_page.inner_text("#selected-name") == first_name and read_displayed_totals(town_page) == INITIAL_TOTALS


def test_write_page_two_tabs_keep_both_decisions(town_page):
    second_page = town_page.context.new_page()
    second_page.goto(town_page.url)
    for page, keys in ((town_page, "nf"), (second_page, "npnnx")):
        expect(page.locator("#totals strong").nth(2)).to_have_text("3" if page is town_page else "2")
        page.keyboard.type(keys)
    for page in (town_page, second_page):
        expect(page.locator("#totals strong").nth(2)).to_have_text("1")
        page.reload()
        assert read_displayed_totals(page)["flooded"] == 3 and "2 decisions" in page.inner_text("#unsaved")


@pytest.mark.parametrize("query", ["1 Élan Way", "1, elan way", "5 Elan Way"])
def test_write_page_search_ranks_exact_address_first(town_page, query):
    town_page.fill("#search", query)
    assert town_page.inner_text("#list strong >> nth=0") == f"{query[0]} Élan Way"


@pytest.mark.parametrize("size", [(1366, 650), (1024, 768), (820, 1180)])
def test_write_page_open_home_leaves_controls_uncovered_and_legible(town_page, size):
    town_page.set_viewport_size({"width": size[0], "height": size[1]})
    town_page.keyboard.type("nf")
    assert all(is_uncovered(town_page, selector) for selector in ("#search", "#chip", "[data-review=dry]", "#save"))
    assert find_low_contrast_elements(town_page) == []


def test_write_page_briefing_numbers_match_whole_list_after_search(town_page):
    expected_names = [name for name in town_page.locator("#list strong").all_inner_texts() if name != "Water"]
    town_page.fill("#search", "12 elan")
    assert count_pdf_pages(town_page, format="A4") == 2
    assert town_page.locator("#briefing-list strong").all_text_contents() == expected_names
    expected_labels = [str(index + 1) for index in range(len(expected_names))]
    assert town_page.locator(".map-badge").all_text_contents() == expected_labels
    assert town_page.locator("#briefing-list .badge").all_text_contents() == expected_labels
    assert {*town_page.locator(".street-name").all_text_contents()} == {"Main Street", "Mill Lane"}
    assert {"001", "002", "999", "998"} <= {*town_page.locator(".grid-label").all_text_contents()}
    town_page.emulate_media(media="print")
    assert town_page.locator("#north-arrow").is_visible() and town_page.locator("#search").is_hidden()


@pytest.mark.parametrize("home_count", [20, 48, 500])
def test_write_page_briefing_takes_two_pages(output_directory, offline_page, tmp_path, home_count):
    def add_homes(data):
        home = next(feature for feature in data["features"] if feature["state"] == "flooded")
        data["features"] = [home | {"key": str(index), "name": "Long name " * 9} for index in range(home_count)]
        data["totals"] |= {"messages": ["A long warning. " * 30] * 9, "unsure_water_m2": 50}

    open_with_modified_data(offline_page, output_directory, tmp_path, add_homes)
    assert count_pdf_pages(offline_page, format="Letter") == 2
    assert count_pdf_pages(offline_page, format="A4", landscape=True) == 2
    assert count_pdf_pages(offline_page, format="Letter", landscape=True) == 2
    assert ("372 homes flooded" in offline_page.text_content("#briefing-notes")) == (home_count == 500)


def test_write_page_reviews_of_homes_and_roads_persist_and_are_applied(model, offline_page, tmp_path):
    out = map_town(model, tmp_path)
    offline_page.goto((out / "situation.html").as_uri())
    offline_page.keyboard.type("nxdf")
    expected_totals = {"flooded": 3, "cut_off": 5, "unsure": 0, "not_seen": 0}
    offline_page.reload()
    assert read_displayed_totals(offline_page) == expected_totals
    offline_page.locator("#list button").first.click()
    offline_page.click("[data-review=dry]")
    assert "0 m of road under water" in offline_page.inner_text("#totals")
    with offline_page.expect_download() as download:
        offline_page.click("#save")
    download.value.save_as(tmp_path / "review.geojson")
    map_town(model, tmp_path, review=tmp_path / "review.geojson")
    totals = read_totals(out)
    assert (totals["buildings"]["flooded"], totals["buildings"]["dry"], totals["road_m"]["flooded"]) == (3, 9, 0)
    offline_page.reload()
    assert read_displayed_totals(offline_page).items() <= totals["buildings"].items()
    assert offline_page.locator("#save").is_hidden()


def test_map_imagery_csv_and_kmz_escape_user_text(output_directory):
    rows = list(csv.DictReader((output_directory / "buildings.csv").open(encoding="utf-8-sig", newline="")))
    assert len(rows) == 13 and (rows[0]["state"], rows[0]["street"]) == ("flooded", f"'{MARKUP}")
    document = ElementTree.fromstring(read_kml(output_directory))
    with ZipFile(output_directory / "situation.kmz") as archive:
        assert {element.text for element in document.iterfind(".//{*}href")} <= set(archive.namelist())
    assert not any("<" in (element.text or "") for element in document.iterfind(".//{*}Placemark//*"))
    layers = {layer.name: len(layer.geometries) for layer in read_layers(output_directory / "situation.kmz")}
    assert (layers["Buildings: flooded"], layers["Buildings: cut off"], layers["Roads: flooded"]) == (2, 3, 1)


def test_write_kmz_antimeridian_keeps_longitudes_in_range(model, offline_page, tmp_path):
    transform = rasterio.Affine(0.5, 0, 819_300, 0, -0.5, 8_118_100)
    image = render_mask(create_uncertain_town_mask())
    map_imagery(write_raster(tmp_path / "t.tif", image, crs="EPSG:32760", transform=transform), tmp_path / "out", model)
    kml = read_kml(tmp_path / "out")
    longitudes = [float(text) for text in re.findall(r"(-?[\d.]+)(?:,-|</east>|</west>)", kml)]
    assert (min(longitudes), max(longitudes)) == (-180, 180) and kml.count("<GroundOverlay>") == 2
    offline_page.goto((tmp_path / "out/situation.html").as_uri())
    assert offline_page.evaluate("overlayLayers.getBounds().getEast() - overlayLayers.getBounds().getWest()") < 0.01


@pytest.mark.parametrize("position", [(29.83, -93.01), (-33.9, 151.2), (60.4, 5.3)])
def test_build_grid_labels_agree_with_references(position):
    latitude, longitude = position
    for line in build_grid((longitude, latitude, longitude + 0.004, latitude + 0.004))["lines"]:
        digits = format_mgrs(*(value + 1e-4 for value in line["ends"][0])).split()
        assert digits[2 if line["axis"] == "easting" else 3][:3] == line["label"]
    assert format_mgrs(38.8895, -77.0352) == "18S UJ 2348 0648"
