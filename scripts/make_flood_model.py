"""Set up the workspace that trains the packaged flood model.

    python scripts/make_flood_model.py DATA WORKSPACE
    cd WORKSPACE && dvc repro

DATA holds the directories `floodnet`, `flood-area`, `towns`, `regions`, `dry` and `dubai`, and the split tables
`floodnet-groups.csv`, `flood-area-groups.csv` and `dubai-groups.csv`. The model's card credits each dataset.

The networks are those that the `gpu` profile gives any flood dataset. This script adds the auxiliary datasets.
"""

import argparse
import json
import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image

from overflight.cli.main import main as run_cli
from overflight.demo.town import PIXEL_M, draw_town
from overflight_flows.dvc_yaml import sync_dvc_yaml
from overflight_flows.setup.edit_params import override_params
from overflight_flows.workspace import Workspace

GROUND = {"name": "ground", "colour": "#000000"}
SCHEMES: dict[str, dict[str, Any]] = {
    "buildings": {"classes": [GROUND, {"name": "building", "colour": "#FF0000", "kind": "building"}]},
    "roads": {"classes": [GROUND, {"name": "road", "colour": "#8C8C8C", "kind": "road", "values": [2]}]},
    "vehicles": {"classes": [GROUND, {"name": "vehicle", "colour": "#FF00F5"}]},
    # A scheme needs two classes. Neither matches one of FloodNet's, so `ground` allows all that are not flooded.
    "unflooded": {"classes": [GROUND, {"name": "unused", "colour": "#FFFFFF", "scored": False}]},
    # Dubai's scenes draw buildings and roads by different conventions, so only its water is used.
    "dubai-water": {
        "classes": [
            {"name": "ground", "colour": "#8429F6", "values": ["#3C1098", "#6EC1E4", "#FEDD3A"]},
            {"name": "water", "colour": "#E2A929", "kind": "water"},
        ],
        "ignore": ["#9B9B9B", "#000000"],
    },
}
TOWN_SPLITS = {"zanzibar": "train", "nairobi": "train", "catanduanes": "val", "kampala": "test"}
DRY_SITE_SPLITS = {"garfield": "train", "caliterra": "test", "lewis": "val"}
MINSK_VIDEO_SPLITS = {"DJI_0005-": "val", "DJI_0762-": "test"}
WALL_GAP_DEGREES = 0.15 / 111_000
"""Taken off footprints that touch, so that the mask shows the border between them."""

CREDITS = {
    "flood-area": '"Flood Area Segmentation", labelled by Faizal Karim and reported as CC0: floods in many countries. '
    "The photos look like press photos, and their own rights are unknown.",
    "towns": "Zanzibar, Nairobi, Catanduanes and Kampala, from the tiles in HOT's fAIr-utilities. The imagery is from "
    "OpenAerialMap, reportedly under CC BY 4.0. The footprints are by OpenStreetMap contributors, under the ODbL.",
    "tartu": "The Estonian Land Board's orthophoto of Tartu, with footprints from the building register, by way of "
    "toomasherodes/orthophoto_mapping. It is reportedly open data with attribution.",
    "austin": "Inria Aerial Image Labeling, by Maggiori, Tarabalka, Charpiat and Alliez, reportedly made from "
    "public-domain data.",
    "japan": "Road surfaces by the Geospatial Information Authority of Japan, under the Public Data License 1.0.",
    "vegas": "Road centre lines of Las Vegas from SpaceNet, with imagery by Maxar, under CC BY-SA 4.0.",
    "namie-sagamihara": "Unlabelled orthophotos under CC BY 4.0. Namie is by Namie Town, with CrisisMappers Japan and "
    "DRONEBIRD. Sagamihara is by CrisisMappers Japan, DRONEBIRD, Furuhashi Lab and YouthMappers AGU, and serves only "
    "for validation.",
    "dry": "OpenDroneMap's sample flights Garfield, Lewis and Caliterra, the last by Dennis Baldwin, under CC0.",
    "minsk": "Streets of Minsk with vehicle boxes, by Yauhen Kharuzhy and the Minsk OpenStreetMap community, under "
    "CC BY-SA.",
    "dubai": '"Semantic segmentation of aerial imagery", by Humans in the Loop with the Mohammed Bin Rashid Space '
    "Centre, labelled by Roia Foundation trainees, under CC0.",
    "sample-town": "The generated town of `overflight sample flight`, with other seeds. Results on that flight "
    "therefore say nothing about accuracy.",
}


@dataclass(frozen=True)
class Source:
    """An auxiliary dataset. Its fields are the options of `overflight import`, and its keys in `params.yaml`."""

    directory: Path
    scheme: str
    splits: Path | dict[str, str]
    water: str
    share: float
    options: list[str] = field(default_factory=list)
    prepare: dict[str, float | None] = field(default_factory=dict)


def run_overflight(*arguments: str | Path) -> None:
    """Run one of Overflight's commands, and exit if it fails."""
    if status := run_cli([str(argument) for argument in arguments]):
        sys.exit(status)


def split_by_name(image_directory: Path, test_count: int = 1, val_count: int = 0) -> dict[str, str]:
    """Hold out the last images of `image_directory` by name, which are neighbours on the ground."""
    names = sorted(path.stem for path in image_directory.iterdir())
    splits = ["train"] * (len(names) - val_count - test_count) + ["val"] * val_count + ["test"] * test_count
    return dict(zip(names, splits, strict=True))


def copy_towns(source_directory: Path, output_directory: Path) -> Path:
    """Copy the towns, with a gap between touching footprints in the training towns."""
    shutil.copytree(source_directory, output_directory, copy_function=shutil.copyfile)
    output_directory.chmod(0o755)
    for town in (town for town, split in TOWN_SPLITS.items() if split == "train"):
        path = output_directory / f"{town}.geojson"
        layer = json.loads(path.read_bytes())
        footprints = shapely.make_valid([shapely.geometry.shape(feature["geometry"]) for feature in layer["features"]])
        margins = shapely.buffer(footprints, WALL_GAP_DEGREES)
        for index, feature in enumerate(layer["features"]):
            neighbours = shapely.intersects(margins, footprints[index]) & (np.arange(len(margins)) != index)
            separated = footprints[index].difference(shapely.union_all(margins[neighbours]))
            if separated.area > footprints[index].area / 2:
                feature["geometry"] = shapely.geometry.mapping(separated)
        path.write_text(json.dumps(layer))
    return output_directory


def write_sample_towns(output_directory: Path) -> Path:
    """Write images and masks of the generated town, a third of them dry. The sample flight has the seed 0."""
    for name in ("images", "masks"):
        (output_directory / name).mkdir(parents=True)
    for seed in range(1, 9):
        town = draw_town(seed, flooded=bool(seed % 3))
        Image.fromarray(town.pixels).save(output_directory / f"images/{seed}.jpg", quality=90)
        Image.fromarray(town.mask).save(output_directory / f"masks/{seed}.png")
    return output_directory


def collect_sources(data: Path) -> dict[str, Source]:
    """Return the auxiliary datasets by name. Those that need rearranging are copied from `data` to `sources`."""
    staging = Path("sources").absolute()
    for site in DRY_SITE_SPLITS:
        shutil.copytree(data / "dry" / site, staging / "dry" / site)
    for region in ("namie", "sagamihara"):
        shutil.copytree(data / "regions" / region / "images", staging / "unlabelled-regions" / region)
    minsk_splits = {
        path.stem: next((split for video, split in MINSK_VIDEO_SPLITS.items() if path.name.startswith(video)), "train")
        for path in sorted((data / "dry/minsk").iterdir())
    }
    town_splits = {f"{town}{index}": split for town, split in TOWN_SPLITS.items() for index in (0, 1)}
    namie_splits = {f"namie/{name}": split for name, split in split_by_name(data / "regions/namie/images").items()}
    sample_towns = write_sample_towns(staging / "sample-town")
    unlabelled = ["--background", "ground"]

    def describe_region(name: str, scheme: str, share: float, pixel_m: float) -> Source:
        directory = data / "regions" / name
        prepare = {"max_side": None, "ground_resolution": pixel_m}
        return Source(directory, scheme, split_by_name(directory / "images", 1, 3), "permanent", share, [], prepare)

    return {
        "flood-area": Source(
            data / "flood-area", "water", data / "flood-area-groups.csv", "flood", 0.16, ["--skip-faulty"]
        ),
        "towns": Source(copy_towns(data / "towns", staging / "towns"), "buildings.yaml", town_splits, "none", 0.14),
        "tartu": describe_region("tartu", "buildings.yaml", 0.07, 0.2),
        "austin": describe_region("austin", "buildings.yaml", 0.06, 0.3),
        "japan": describe_region("japan", "roads.yaml", 0.06, 0.2),
        "vegas": describe_region("vegas", "roads.yaml", 0.06, 0.38),
        "namie-sagamihara": Source(
            staging / "unlabelled-regions",
            "unflooded.yaml",
            namie_splits | {"sagamihara": "val"},
            "permanent",
            0.04,
            unlabelled,
            {"max_side": None, "ground_resolution": 0.237},
        ),
        "dry": Source(staging / "dry", "water", DRY_SITE_SPLITS, "none", 0.015, unlabelled),
        "minsk": Source(
            data / "dry/minsk", "vehicles.yaml", minsk_splits, "none", 0.03, ["--labels", str(data / "dry/minsk-boxes")]
        ),
        "dubai": Source(
            data / "dubai", "dubai-water.yaml", data / "dubai-groups.csv", "permanent", 0.05, [], {"max_side": 1024}
        ),
        "sample-town": Source(
            sample_towns,
            "floodnet",
            split_by_name(sample_towns / "images", 1, 1),
            "flood",
            0.015,
            [],
            {"max_side": 1216, "ground_resolution": PIXEL_M},
        ),
    }


def import_source(name: str, source: Source) -> dict[str, Any]:
    """Import `source` for FloodNet's model, and return its overrides of `params.yaml`."""
    table = source.splits
    if isinstance(table, dict):
        rows = "".join(f"{key},{split}\n" for key, split in table.items())
        (table := Path(f"{name}.csv")).write_text(f"id,split\n{rows}")
    command = ["import", "folders", str(source.directory), "--name", name, "--classes", source.scheme]
    run_overflight(*command, "--splits", table, "--for", "floodnet", "--water", source.water, *source.options)
    overrides = {f"datasets.{name}.prepare.{key}": value for key, value in source.prepare.items()}
    return overrides | {f"datasets.{name}.about": CREDITS[name], f"datasets.floodnet.extra.{name}.share": source.share}


def main() -> None:
    """Make the workspace, import the datasets, and write the model's settings."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("workspace", type=Path)
    options = parser.parse_args()
    data = options.data.absolute()
    run_overflight("init", options.workspace, "--profile", "gpu")
    os.chdir(options.workspace)
    for name, scheme in SCHEMES.items():
        Path(f"{name}.yaml").write_text(json.dumps({"name": name} | scheme))
    run_overflight(
        "import",
        "floodnet",
        data / "floodnet",
        "--name",
        "floodnet",
        "--splits",
        data / "floodnet-groups.csv",
        "--minutes",
        "7",
    )
    credit = Workspace.find().get_dataset_paths("floodnet").get_raw_value("about").partition("```")[0]
    commands = "```sh\npython scripts/make_flood_model.py DATA WORKSPACE\ncd WORKSPACE && dvc repro\n```"
    overrides: dict[str, Any] = {"about": credit + commands, "prepare.max_side": 512}
    override_params(
        Workspace.find(),
        {f"datasets.floodnet.{key}": value for key, value in overrides.items()},
    )
    overrides = {"datasets.floodnet.extra.flood-area.oblique": True}
    # Each shows one site throughout, so its scores are not reported as accuracy.
    overrides |= {f"datasets.{name}.prepare.allow_overlap": True for name in ("minsk", "sample-town")}
    for name, source in collect_sources(data).items():
        overrides |= import_source(name, source)
    override_params(Workspace.find(), overrides)
    sync_dvc_yaml(Workspace.find())


if __name__ == "__main__":
    main()
