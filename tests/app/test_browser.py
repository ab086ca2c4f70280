"""The app in Chromium."""

import base64
import json
from zipfile import ZipFile

import numpy as np
import pytest
import shapely
from playwright.sync_api import expect

from overflight import map_imagery
from overflight.cli.main import main
from overflight.data.crs import WGS84, reproject_geometry
from support.app_server import AppServer
from support.browser_checks import count_pdf_pages, find_low_contrast_elements, is_uncovered, read_displayed_totals
from support.stub_bundle import render_mask, write_raster
from support.synthetic_town import CLASS_INDICES, UTM_CRS, create_town_mask, read_totals, transform_to_utm

INITIAL_TOTALS = {"flooded": 2, "cut_off": 6, "unsure": 3, "not_seen": 0}


@pytest.fixture
def app_page(page):
    """A page in a fresh context. A script error, a dialog or a request to another host fails the test."""
    context = page.context.browser.new_context(viewport={"width": 1366, "height": 650})
    errors = []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("dialog", errors.append)
    context.on(
        "request", lambda request: request.url.startswith(("http://127.0.0.1:", "file:")) or errors.append(request)
    )
    yield context.new_page()
    context.close()
    assert errors == []


@pytest.fixture(scope="module")
def server(model, town, tmp_path_factory):
    """The app on an incident with a dry flight and, a day later, a flooded one."""
    directory = tmp_path_factory.mktemp("browser")
    dry_mask = create_town_mask()
    for flooded_name, dry_name in (
        ("water", "grass"),
        ("road flooded", "road non-flooded"),
        ("building flooded", "building non-flooded"),
    ):
        dry_mask[dry_mask == CLASS_INDICES[flooded_name]] = CLASS_INDICES[dry_name]
    layers = {"buildings": town.homes, "roads": town.roads}
    map_imagery(
        write_raster(directory / "dry.tif", render_mask(dry_mask)),
        directory / "out",
        model,
        flown_at="2026-06-01 09:00",
        **layers,
    )
    map_imagery(town.mosaic, directory / "out", model, flown_at="2026-06-02 09:00")
    with AppServer(directory, model, directory / "out") as server:
        yield server


@pytest.fixture
def incident_page(server, app_page):
    """The page of `server`. The edits of the test are undone after it."""
    app_page.goto(server.url)
    expect_totals(app_page, **INITIAL_TOTALS)
    yield app_page
    app_page.evaluate("editChain")
    for edit in server.send_request("GET", "situation")["edits"]:
        server.send_request("DELETE", f"reviews/{edit['id']}")


def expect_totals(page, **counts):
    for index, name in enumerate(INITIAL_TOTALS):
        if name in counts:
            expect(page.locator("#totals strong").nth(index)).to_have_text(str(counts[name]))


def drop_file(page, selector, path):
    transfer = page.evaluate_handle(
        """([name, text]) => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([Uint8Array.from(atob(text), (character) => character.charCodeAt())], name));
          return transfer;
        }""",
        [path.name, base64.b64encode(path.read_bytes()).decode()],
    )
    page.dispatch_event(selector, "drop", {"dataTransfer": transfer})


def draw_shape(page, tool_label, *town_pixels):
    """Draw with the tool `tool_label` by clicking at `town_pixels`, which are pixels of the town's mosaic."""
    page.click("#fit")
    page.get_by_role("button", name=tool_label, exact=True).click()
    points = reproject_geometry(transform_to_utm(shapely.points(np.array(town_pixels, float))), UTM_CRS, WGS84)
    for point in points:
        position = page.evaluate("point => map.latLngToContainerPoint(point)", [point.y, point.x])
        page.click("#map", position=position)
    if len(points) > 1:
        page.click("#finish-drawing")


def download_export(page, name, directory):
    with page.expect_download(timeout=120_000) as download:
        page.click(f"[data-export='{name}']")
    download.value.save_as(directory / name)
    return directory / name


def test_app_empty_incident_to_briefing_equals_command_line(model, town, app_page, tmp_path):
    page = app_page
    with AppServer(tmp_path, model) as server:
        page.goto(server.url)
        assert find_low_contrast_elements(page) == []
        page.get_by_label("Name").fill("<u>June</u> flood")
        page.get_by_label("Author").fill("Duty analyst")
        page.keyboard.press("Enter")
        expect(page.locator("#empty-title")).to_have_text("Drop a flight here")
        drop_file(page, "[data-option=buildings]", town.homes)
        expect(page.locator("#tasks")).to_contain_text("homes.gpkg")
        page.get_by_role("button", name="Choose roads").click()
        expect(page.locator("#chooser-path")).to_have_value(str(tmp_path))
        page.fill("#chooser-path", str(town.roads.parent))
        page.keyboard.press("Enter")
        assert find_low_contrast_elements(page) == []
        page.get_by_role("button", name="roads.gpkg").click()
        expect(page.locator("#tasks")).to_contain_text("roads.gpkg")
        drop_file(page, "#empty-map", town.mosaic)
        expect(page.locator("#cancel")).to_be_visible()
        expect(page.locator("#tasks")).to_contain_text("<i>town.tif")
        page.reload()
        expect_totals(page, **INITIAL_TOTALS)
        page.click("[data-tab=sources]")
        expect(page.locator("[data-option=buildings]")).to_contain_text("13")
        assert not page.locator("u, i, b").count() and find_low_contrast_elements(page) == []

        page.keyboard.type("nff")
        draw_shape(page, "Road closure", (520, 180), (520, 220))
        expect(page.locator("#status")).to_contain_text("Road closure is drawn, and stored")
        page.click("#open-export")
        paths = {
            name: download_export(page, name, tmp_path)
            for name in ("situation.html", "situation.kmz", "buildings.csv", "situation.gpkg", "labels.zip")
        }
        assert find_low_contrast_elements(page) == [] and count_pdf_pages(page, format="A4") == 2
        displayed_totals, edits = read_displayed_totals(page), page.evaluate("situation.edits")
        page.goto(server.url)
        expect(page.locator("#incidents")).to_contain_text("<u>June</u> flood")

    (tmp_path / "review.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": edits}))
    options = {"buildings": town.homes, "roads": town.roads, "model": model, "incident": "<u>June</u> flood"}
    options |= {"author": "Duty analyst", "out": tmp_path / "cli"}
    assert main(["map", str(town.mosaic), *(f"--{name}={value}" for name, value in options.items())]) == 0
    assert main(["map", f"--out={tmp_path / 'cli'}", f"--review={tmp_path / 'review.geojson'}"]) == 0
    totals = read_totals(tmp_path / "cli")
    assert totals == read_totals(tmp_path / "Overflight/u-June-u-flood")
    assert displayed_totals.items() <= totals["buildings"].items() and displayed_totals["flooded"] == 4
    assert paths["buildings.csv"].read_bytes() == (tmp_path / "cli/buildings.csv").read_bytes()
    assert any("masks/" in name and name.endswith(".png") for name in ZipFile(paths["labels.zip"]).namelist())
    assert "555-0100" not in paths["situation.html"].read_text()
    page.goto(paths["situation.html"].as_uri())
    assert read_displayed_totals(page) == displayed_totals and page.inner_text("#title") == "<u>June</u> flood"


def test_app_double_click_typing_and_undo_change_only_intended_home(incident_page):
    page = incident_page
    page.locator("#list button").nth(1).click()
    page.keyboard.type("4 Oxford Road")
    page.fill("#search", "5, <b>Mill</b> Lane")
    assert page.inner_text("#list strong >> nth=0") == "5 <b>Mill</b> Lane"
    page.click("#start-review")
    first_name = page.inner_text("#selected-name")
    expect(page.locator("#chip")).to_have_js_property("naturalWidth", 480)
    assert all(is_uncovered(page, selector) for selector in ("#search", "#chip", "[data-review=dry]"))
    page.dblclick("[data-review=dry]")
    expect(page.locator("#edit-list li")).to_have_count(1)
    assert read_displayed_totals(page) == INITIAL_TOTALS | {"unsure": 2} and find_low_contrast_elements(page) == []
    page.keyboard.type("fuu")
    expect(page.locator("#edit-list li")).to_have_count(0)
    expect_totals(page, **INITIAL_TOTALS)
    expect(page.locator("#selected-name")).to_have_text(first_name)


def test_app_two_tabs_agree(incident_page):
    second_page = incident_page.context.new_page()
    second_page.goto(incident_page.url)
    incident_page.keyboard.type("nf")
    expect_totals(second_page, flooded=3, unsure=2)
    second_page.keyboard.type("nf")
    expect_totals(incident_page, flooded=4, unsure=1)
    incident_page.click("[data-tab=edits]")
    incident_page.locator("#edit-list").get_by_role("button", name="Undo").first.click()
    expect_totals(second_page, flooded=3, unsure=2)


def test_app_drawings_change_totals_and_access(incident_page):
    page = incident_page
    draw_shape(page, "Dry ground", (385, 245), (415, 245), (415, 355), (385, 355))
    expect(page.locator("#totals")).to_contain_text("0 m of road under water")
    page.click("#undo")
    expect_totals(page, cut_off=6)
    draw_shape(page, "Water", (440, 135), (500, 135), (500, 190), (440, 190))
    expect_totals(page, flooded=3)
    draw_shape(page, "Missed building", (100, 220), (130, 220), (130, 250), (100, 250))
    expect(page.locator("#totals")).to_contain_text("of 14")
    draw_shape(page, "Safe place", (400, 465))
    expect(page.locator(".marker.safe-place")).to_have_count(1)
    page.pdf()
    assert page.locator("#briefing-list li", has_text="safe place").locator(".badge").all_text_contents() == ["A"]


def test_app_keyboard_draws_polygon(incident_page):
    incident_page.get_by_role("button", name="Water", exact=True).press("Enter")
    for key in ("ArrowLeft", "ArrowUp", "ArrowRight"):
        incident_page.keyboard.press("Space")
        incident_page.evaluate("void (window.moved = new Promise((resolve) => map.once('moveend', () => resolve())))")
        incident_page.keyboard.press(key)
        incident_page.evaluate("moved")
    incident_page.keyboard.press("Enter")
    expect(incident_page.locator("#edit-list li")).to_have_count(1)
    assert incident_page.evaluate("situation.edits[0].geometry.coordinates[0].length") == 4


def test_app_shows_flights_route_photo_and_answer(incident_page):
    page = incident_page
    assert "Since the previous flight, 2 homes" in page.inner_text("#notices")
    page.fill("#search", "2 <b>Mill")
    page.keyboard.press("Enter")
    expect(page.locator("#route")).to_contain_text("Dry route")
    assert "2 Jun 2026, 09:00" in page.inner_text("#facts")
    page.click("#enlarge")
    expect(page.locator("#photo-map img")).to_have_js_property("naturalWidth", 1400)
    page.keyboard.press("Escape")
    page.fill("#question", "How many homes are flooded?")
    page.keyboard.press("Enter")
    expect(page.locator("#answer-text strong")).to_have_text("2")
    page.press("#flight", "ArrowLeft")
    expect_totals(page, flooded=0, cut_off=0)
    assert "1 Jun 2026" in page.inner_text("#flight-label") and page.locator("#decisions").is_hidden()
    assert find_low_contrast_elements(page) == []
