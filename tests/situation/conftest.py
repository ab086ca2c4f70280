import pytest

from support.stub_bundle import create_stub_bundle, render_mask, write_raster
from support.synthetic_town import create_town_mask


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return create_stub_bundle(tmp_path_factory.mktemp("model") / "painted", max_side=320, rules={"min_area": 60})


@pytest.fixture
def mosaic(tmp_path):
    return write_raster(tmp_path / "town.tif", render_mask(create_town_mask()))
