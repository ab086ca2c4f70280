"""The photo gallery, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from overflight import Bundle, map_imagery
from overflight.data.camera_tags import CameraTags
from overflight.demo.flight import save_drone_photo
from overflight.mapping.output import ResultStore
from overflight.mapping.report import write_gallery
from overflight.situation.colours import get_class_colours
from support.samples import FLOOD_SCHEME, save_image
from support.stub_bundle import create_street_mask, render_mask, write_raster

SPECIAL_FILENAME = "=1+1 <img src=x onerror=alert(1)> #50% '\".jpg"


@pytest.fixture(scope="module")
def gallery_url(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gallery")
    save_drone_photo(
        directory / "in" / SPECIAL_FILENAME, render_mask(create_street_mask()), CameraTags(position=(29.76, -95.5))
    )
    for index in range(60):
        save_image(directory / f"in/{index}.png", render_mask(create_street_mask(flooded=False)))
    write_raster(directory / "in/town.tif", render_mask(create_street_mask()))
    (directory / "in/<b>bad.jpg").write_bytes(b"")
    map_imagery(directory / "in", directory / "out", model)
    return (directory / "out/report.html").as_uri()


def test_gallery_sorts_filters_and_escapes_names(gallery_url, offline_page):
    offline_page.goto(gallery_url)
    names = offline_page.locator(".card .name")
    assert {*names.all_inner_texts()[:2]} == {SPECIAL_FILENAME, "town.tif"} and names.count() == 48
    assert offline_page.locator(
        "#plot circle"
    ).count() == 2 and "60 of 62 images have no position" in offline_page.inner_text("#unlocated")
    assert re.search(r"\d+ m of road flooded.*m²", offline_page.locator(".card", has_text="town.tif").inner_text())
    offline_page.click("#next")
    assert names.count() == 15
    offline_page.select_option("#sort", "image")
    offline_page.fill("#search", "5")
    assert names.all_inner_texts()[1:4] == ["5.png", "15.png", "25.png"]
    offline_page.fill("#search", "bad")
    assert names.all_inner_texts() == ["<b>bad.jpg"] and not offline_page.locator("b").count()
    offline_page.fill("#search", "")
    offline_page.get_by_role("link", name="could not be mapped").click()
    assert names.all_inner_texts() == ["<b>bad.jpg"]


def test_gallery_detail_view_supports_keyboard_in_narrow_viewport(gallery_url, offline_page):
    offline_page.set_viewport_size({"width": 390, "height": 800})
    offline_page.goto(gallery_url)
    assert offline_page.evaluate("document.documentElement.scrollWidth") <= 390
    assert offline_page.locator("aside .legend").bounding_box()["y"] < 400
    thumbnail = offline_page.get_by_role("button", name="Enlarge town.tif")
    thumbnail.focus()
    offline_page.keyboard.press("Enter")
    photo = offline_page.locator("#comparison img").first
    photo.evaluate("image => image.decode()")
    width = photo.bounding_box()["width"]
    assert thumbnail.bounding_box()["width"] <= width <= 390 and offline_page.locator("#detail .legend").is_visible()
    assert "Verdict: flooded" in offline_page.inner_text("#values") and "true" not in offline_page.inner_text("#values")
    offline_page.keyboard.press("+")
    assert photo.bounding_box()["width"] == pytest.approx(2 * width, abs=2)
    offline_page.keyboard.press("ArrowRight")
    assert offline_page.inner_text("#selected-name") != "town.tif"
    offline_page.keyboard.press("ArrowLeft")
    assert offline_page.inner_text("#selected-name") == "town.tif"


def test_gallery_back_navigation_applies_restored_filter(gallery_url, offline_page):
    offline_page.goto(gallery_url)
    offline_page.select_option("#filter", "not mapped")
    offline_page.get_by_role("link", name="The situation report").click()
    offline_page.go_back()
    expect(offline_page.locator("#filter")).to_have_value("not mapped")
    expect(offline_page.locator(".card")).to_have_count(1)


def test_gallery_print_includes_every_photo(gallery_url, offline_page):
    offline_page.goto(gallery_url)
    offline_page.evaluate(
        "addEventListener('beforeprint', () => (window.printed = document.querySelectorAll('.card').length))"
    )
    assert offline_page.pdf(format="A4").startswith(b"%PDF") and offline_page.evaluate("printed") == 63


def test_gallery_headline_reports_all_inputs_failed(model, tmp_path, offline_page):
    (tmp_path / "bad.jpg").write_bytes(b"")
    map_imagery(tmp_path / "bad.jpg", tmp_path / "out", model)
    offline_page.goto((tmp_path / "out/report.html").as_uri())
    assert offline_page.inner_text("h1") == "No image could be mapped"


def test_gallery_enlarged_view_shows_original_photo(model, tmp_path, offline_page):
    image = render_mask(create_street_mask()).repeat(4, axis=0).repeat(4, axis=1)
    save_image(tmp_path / "in" / SPECIAL_FILENAME, image)
    map_imagery(tmp_path / "in", tmp_path / "out", model)
    offline_page.goto((tmp_path / "out/report.html").as_uri())
    offline_page.click(".thumbnail")
    expect(offline_page.locator("#comparison img").first).to_have_js_property("naturalWidth", image.shape[1])
    assert image.shape[1] > 512 and offline_page.get_by_role("link", name="Open the photo").is_visible()
    (tmp_path / "in" / SPECIAL_FILENAME).unlink()
    offline_page.reload()
    offline_page.click(".thumbnail")
    expect(offline_page.locator("#preview-note")).to_be_visible()


def test_gallery_counts_equal_summary(model, tmp_path, offline_page):
    image = render_mask(create_street_mask())
    save_image(tmp_path / "in/colour.png", image)
    save_image(tmp_path / "in/mirrored.png", image[:, ::-1].copy())
    rows = map_imagery(tmp_path / "in", tmp_path / "out", model)
    records = ResultStore(tmp_path / "out").read_records()
    records[0].result.columns["unsure"] = rows[0]["unsure"] = True
    write_gallery(tmp_path / "out/report.html", tmp_path / "out", records, Bundle(model).manifest, {})
    offline_page.goto((tmp_path / "out/report.html").as_uri())
    offline_page.select_option("#filter", "flooded")
    assert [row["flooded"] for row in rows] == [True, True] and offline_page.locator(".card").count() == 2
    assert offline_page.inner_text("h1").startswith("2 of 2 images show flooding, and 1 is unsure")


def test_get_class_colours_are_distinct():
    assert len(set(get_class_colours(FLOOD_SCHEME))) == len(FLOOD_SCHEME.classes)
