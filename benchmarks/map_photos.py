"""Time `overflight map` on 12-megapixel photos, against a stock PyTorch loop in the same run.

    python benchmarks/map_photos.py PHOTOS [--count 200]

PHOTOS is a folder of real photos. They are enlarged to 4000×3000, with grain so that they weigh what a drone's do.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import segmentation_models_pytorch as smp
import torch
from PIL import Image

from overflight.core.progress import map_with_progress
from overflight.data.images import read_photo
from overflight.data.paths import find_files

SIZE = (4000, 3000)


def write_photos(source: Path, count: int, directory: Path) -> None:
    """Write evenly spaced photos, enlarged."""
    directory.mkdir()
    originals = find_files(source, frozenset({".jpg", ".jpeg"}))
    grain = np.random.default_rng(0).integers(0, 10, (*SIZE[::-1], 1), np.uint8).repeat(3, axis=2)

    def write_photo(index: int) -> None:
        photo = cv2.resize(read_photo(source / originals[index * len(originals) // count]), SIZE)
        Image.fromarray(cv2.add(photo, grain)).save(directory / f"{index}.jpg", quality=90)

    map_with_progress(write_photo, range(count), "Making photos")


@torch.inference_mode()
def run_stock_loop(network: torch.nn.Module, photos: list[Path], output_directory: Path) -> None:
    """Decode, reduce to 512×384, run U-Net on ResNet-18, enlarge the mask, and encode a PNG."""
    for path in photos:
        photo = cv2.imread(str(path))
        assert photo is not None
        batch = torch.tensor(cv2.resize(photo, (512, 384), interpolation=cv2.INTER_AREA)).permute(2, 0, 1)[None] / 255
        mask = network(batch.contiguous())[0].argmax(dim=0).byte().numpy()
        # An untrained network's mask is noise, which would be slow to encode. This one is as quick as can be.
        cv2.imwrite(str(output_directory / "stock.png"), cv2.resize(mask // 10, SIZE, interpolation=cv2.INTER_NEAREST))


def time_command(*arguments: str | Path) -> float:
    """Run `overflight` with `arguments`, and return the wall-clock seconds including start-up."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "overflight", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def time_against_stock(directory: Path, *options: str | Path) -> tuple[float, float]:
    """Return the seconds of the stock loop and of `map` on the photos in `directory / "in"`.

    Half of the stock loop runs before `map` and half after, so that drift in machine speed favours neither.
    """
    network = smp.Unet("resnet18", encoder_weights=None, classes=10).eval()
    photos = sorted(directory.glob("in/*.jpg"))
    run_stock_loop(network, photos[:2], directory)
    start = time.perf_counter()
    run_stock_loop(network, photos[0::2], directory)
    map_seconds = time_command("map", directory / "in", "--out", directory / "out", *options)
    run_stock_loop(network, photos[1::2], directory)
    return time.perf_counter() - start - map_seconds, map_seconds


def main() -> None:
    """Print the times of `map`, `--help` and `ask`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        write_photos(options.photos, options.count, directory / "in")
        photos = sorted(directory.glob("in/*.jpg"))
        stock_seconds, map_seconds = time_against_stock(directory)
        print(f"{len(photos)} photos of {np.mean([path.stat().st_size for path in photos]) / 1e6:.1f} MB")
        print(
            f"stock loop {stock_seconds:.1f} s, map {map_seconds:.1f} s: "
            f"{stock_seconds / map_seconds:.2f} times as fast"
        )
        print(f"--help {min(time_command('--help') for _ in range(3)):.2f} s")
        ask_arguments = "ask", photos[0], "How many houses are flooded?", "--evidence", directory / "why.jpg"
        print(f"ask, as a new process: {np.median([time_command(*ask_arguments) for _ in range(3)]):.2f} s")


if __name__ == "__main__":
    main()
