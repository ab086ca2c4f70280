"""The commands of docs/situation.md run as they are printed, and do what the page says."""

import re
import shlex
from pathlib import Path

import shapely

from overflight.bundle import layout
from overflight.cli.main import main
from support.synthetic_town import (
    HOUSES,
    MAIN_STREET,
    SIDE_STREET,
    create_dry_town_mask,
    create_house_polygon,
    create_town_mask,
    read_features,
    read_totals,
    write_layer,
    write_mosaic,
    write_review,
)


def test_situation_page_commands_build_one_record(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(layout, "PACKAGED_BUNDLE_DIRECTORY", model)
    monkeypatch.chdir(tmp_path)
    write_mosaic(tmp_path / "monday/town.tif", create_town_mask(), "2026-06-01T10:00")
    write_mosaic(tmp_path / "tuesday/town.tif", create_dry_town_mask(), "2026-06-02T10:00")
    write_mosaic(tmp_path / "wednesday.tif", create_town_mask())
    write_mosaic(tmp_path / "last-summer.tif", create_dry_town_mask())
    write_layer(tmp_path / "homes.gpkg", [create_house_polygon(centre) for centre in HOUSES])
    write_layer(tmp_path / "roads.gpkg", [MAIN_STREET, SIDE_STREET])
    write_layer(tmp_path / "shelters.gpkg", [shapely.Point(100, 190)], name=["School"])
    write_review(tmp_path / "review.geojson", (540, 165), "flooded")
    page = (Path(__file__).parents[2] / "docs/situation.md").read_text()
    flooded_counts, id_sets = [], []
    for command in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        assert main(shlex.split(command)[1:]) == 0, command
        if " ask " in command:
            assert capsys.readouterr().out.splitlines()[-1] == "6"
        elif "--out result/" in command:
            totals = read_totals(tmp_path / "result")
            assert totals["layers"].keys() >= {"buildings", "roads"}, command
            flooded_counts.append(totals["buildings"]["flooded"])
            id_sets.append({row["id"] for row in read_features(tmp_path / "result", "buildings")})
    assert flooded_counts == [2, 0, 2, 2, 2, 2, 3, 1, 3]
    assert all(ids == id_sets[0] for ids in id_sets) and len(id_sets[0]) == len(HOUSES)
