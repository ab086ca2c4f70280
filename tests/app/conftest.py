from types import SimpleNamespace

import pytest

from support.stub_bundle import create_stub_bundle, render_mask, write_raster
from support.synthetic_town import (
    HOUSES,
    MAIN_STREET,
    SIDE_STREET,
    create_house_polygon,
    create_uncertain_town_mask,
    write_layer,
)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return create_stub_bundle(tmp_path_factory.mktemp("model") / "stub", max_side=320, rules={"min_area": 60})


@pytest.fixture(scope="package")
def town(tmp_path_factory):
    """The paths of the synthetic town's mosaic, homes and roads."""
    directory = tmp_path_factory.mktemp("town")
    addresses = [f"{index + 1} <b>Mill</b> Lane" for index in range(len(HOUSES))]
    return SimpleNamespace(
        mosaic=write_raster(directory / "flight/<i>town.tif", render_mask(create_uncertain_town_mask())),
        homes=write_layer(
            directory / "homes.gpkg", [*map(create_house_polygon, HOUSES)], address=addresses, phone=["555-0100"] * 13
        ),
        roads=write_layer(directory / "roads.gpkg", [MAIN_STREET, SIDE_STREET], name=["Main Street", "Mill Lane"]),
    )
