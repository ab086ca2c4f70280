"""Reading an input file makes no network request. The tests run their own HTTP server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import overflight
from overflight import InputError
from overflight.data.masks import read_mask
from overflight.data.vectors import read_layers
from support.samples import FLOOD_SCHEME

VRT = """<VRTDataset rasterXSize="64" rasterYSize="64"><SRS>EPSG:32615</SRS>
<GeoTransform>0,0.5,0,0,0,-0.5</GeoTransform>
{bands}</VRTDataset>"""
BAND = """<VRTRasterBand dataType="Byte"><SimpleSource>
<SourceFilename relativeToVRT="1">{}</SourceFilename></SimpleSource></VRTRasterBand>"""
WMS = """<GDAL_WMS><Service name="TMS"><ServerUrl>{}/${{z}}/${{x}}/${{y}}.png</ServerUrl></Service><DataWindow>
<UpperLeftX>0</UpperLeftX><UpperLeftY>128</UpperLeftY><LowerRightX>128</LowerRightX><LowerRightY>0</LowerRightY>
<TileLevel>0</TileLevel></DataWindow><Projection>EPSG:3857</Projection><BlockSizeX>256</BlockSizeX>
<BlockSizeY>256</BlockSizeY></GDAL_WMS>"""


@pytest.fixture
def server_url(monkeypatch):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
    assert requests == []


@pytest.mark.parametrize(
    "source", ["/vsicurl/{}/a.tif", "{}/a.tif", "/vsizip//vsicurl/{}/a.zip/a.tif", "inner.vrt", "service.xml"]
)
def test_open_raster_remote_source_fails_without_request(model, tmp_path, server_url, source):
    (tmp_path / "service.xml").write_text(WMS.format(server_url))
    (tmp_path / "inner.vrt").write_text(VRT.format(bands=3 * BAND.format(f"/vsicurl_streaming/{server_url}/a.tif")))
    (tmp_path / "service.tif").write_text(WMS.format(server_url))
    for name in ("a.vrt", "b.tif", "c.png"):
        (tmp_path / name).write_text(VRT.format(bands=3 * BAND.format(source.format(server_url))))
    assert {row["status"] for row in overflight.map_imagery(tmp_path, tmp_path / "out", model)} == {"failed"}
    with pytest.raises(InputError):
        read_mask(tmp_path / "b.tif", FLOOD_SCHEME)


def test_read_layers_remote_source_raises_without_request(tmp_path, server_url):
    linked_crs_layer = {
        "type": "FeatureCollection",
        "crs": {"type": "link", "properties": {"href": server_url}},
        "features": [],
    }
    for content in (
        f'<OGRVRTDataSource><OGRVRTLayer name="a">'
        f"<SrcDataSource>{server_url}/a.json</SrcDataSource></OGRVRTLayer></OGRVRTDataSource>",
        f"<OGRWFSDataSource><URL>{server_url}</URL></OGRWFSDataSource>",
        json.dumps(linked_crs_layer),
    ):
        (tmp_path / "lakes.geojson").write_text(content)
        with pytest.raises(InputError, match="does not read from the network"):
            read_layers(tmp_path / "lakes.geojson")
