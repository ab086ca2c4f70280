"""`map` and `ask` open no external connection and store no telemetry id. `test_pipeline.py` covers training."""

import subprocess
import sys

import pytest
import rasterio

from support.network_isolation import (
    build_isolated_command,
    can_isolate_network,
    find_external_connections,
    list_home_files,
)
from support.samples import save_image
from support.stub_bundle import create_street_mask, render_mask, write_raster

pytestmark = pytest.mark.skipif(not can_isolate_network(), reason="needs unshare, ip and strace")


@pytest.mark.parametrize("arguments", [["map", "in", "--out", "out"], ["ask", "in/a.jpg", "Is the image flooded?"]])
def test_map_and_ask_make_no_external_connection_or_home_file(tmp_path, arguments):
    save_image(tmp_path / "in/a.jpg", render_mask(create_street_mask()))
    write_raster(
        tmp_path / "in/b.tif",
        render_mask(create_street_mask()),
        transform=rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 3_300_000),
    )
    subprocess.run(
        build_isolated_command([sys.executable, "-m", "overflight", *arguments], tmp_path), cwd=tmp_path, check=True
    )
    assert find_external_connections(tmp_path) == list_home_files(tmp_path) == []


def test_find_external_connections_detects_dns_lookup(tmp_path):
    subprocess.run(
        build_isolated_command([sys.executable, "-c", "import socket; socket.gethostbyname('a.invalid')"], tmp_path)
    )
    assert find_external_connections(tmp_path)
