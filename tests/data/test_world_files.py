"""Rasters whose georeference is outside the image file."""

import zipfile

import pytest
import rasterio
from rasterio.crs import CRS

from overflight import map_imagery
from support.samples import save_image
from support.stub_bundle import create_street_mask, render_mask


@pytest.mark.parametrize("filenames", [("a.tif", "a.tfw", "a.prj"), ("a.png", "a.PGW", "a.PRJ")])
def test_map_imagery_world_file_takes_crs_from_projection_file(model, tmp_path, filenames):
    image_path, world_path, projection_path = (tmp_path / name for name in filenames)
    save_image(image_path, render_mask(create_street_mask()))
    world_path.write_text("0.5\r\n0\r\n0\r\n-0.5\r\n500000.25\r\n3299999.75\r\n")
    for epsg in (32615, 32616):
        projection_path.write_text(CRS.from_epsg(epsg).to_wkt(version="WKT1_ESRI"))
        (row,) = map_imagery(image_path, tmp_path / "out", model)
        assert row["placed"] and row["longitude"] == pytest.approx(6 * (epsg - 32600) - 183, abs=0.01)
        with rasterio.open(tmp_path / "out" / row["mask"]) as mask:
            assert (mask.crs.to_epsg(), mask.bounds.left) == (epsg, 500_000)


def test_map_imagery_kmz_overlay_names_remedy(model, tmp_path):
    with zipfile.ZipFile(tmp_path / "tiles.kmz", "w") as archive:
        archive.writestr("doc.kml", "<kml><Document><GroundOverlay/></Document></kml>")
    (row,) = map_imagery(tmp_path / "tiles.kmz", tmp_path / "out", model)
    assert row["status"] == "failed" and "Export the imagery as a GeoTIFF" in row["reason"]
