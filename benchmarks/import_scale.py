"""Time and peak memory of `overflight import` and `check`, on generated tiles in BDCI's layout.

python benchmarks/import_scale.py [--tiles 14600 146000]
"""

import argparse
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from measuring import measure_command
from overflight.core.progress import map_with_progress
from overflight.core.scheme import load_scheme
from overflight.demo.scenes import generate_land_scene

SCENE_COUNT = 200


def write_tiles(directory: Path, count: int) -> None:
    """Write `count` tiles of 96 pixels. Each has a unique texture, so that it has keypoints and is no duplicate."""
    rng = np.random.default_rng(0)
    scenes = [generate_land_scene(load_scheme("bdci"), rng) for _ in range(SCENE_COUNT)]
    masks = [cv2.imencode(".png", mask)[1].tobytes() for _, mask in scenes]
    for name in ("img_train", "lab_train"):
        (directory / name).mkdir(parents=True)

    def write_tile(index: int) -> None:
        texture = np.random.default_rng(index).integers(0, 200, (16, 16, 3), np.uint8)
        image = cv2.add(
            scenes[index % SCENE_COUNT][0] // 8, cv2.resize(texture, (96, 96), interpolation=cv2.INTER_CUBIC)
        )
        cv2.imwrite(str(directory / f"img_train/T{index:06}.jpg"), image)
        (directory / f"lab_train/T{index:06}.png").write_bytes(masks[index % SCENE_COUNT])

    map_with_progress(write_tile, range(count), "Making tiles")


def main() -> None:
    """Print a line for each size and command."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiles", type=int, nargs="+", default=[14_600, 146_000])
    for count in parser.parse_args().tiles:
        with TemporaryDirectory() as scratch:
            source = Path(scratch, "source")
            workspace = Path(scratch, "workspace")
            with get_context("spawn").Pool(1) as pool:  # A child's peak memory would start at this process's.
                pool.apply(write_tiles, (source, count))
            measure_command("init", workspace, "--profile", "cpu")
            for command in (["import", "bdci", str(source), "--name", "tiles"], ["check", "tiles"]):
                seconds, gigabytes = measure_command(*command, working_directory=workspace)
                print(
                    f"{count} tiles, {command[0]}: {1000 * seconds / count:.1f} core-ms a tile, {gigabytes:.2f} GB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
