"""Measure the label audit on spoiled masks, and the suggested order of labelling against a random one.

    python benchmarks/labels.py audit SOURCE --classes SCHEME --splits CSV --out DIR
    python benchmarks/labels.py order WORKSPACE NAME --out DIR

`audit` needs the folders `images` and `masks` in SOURCE. `order` needs `dvc repro prepare-NAME`, and scores only val.
"""

import argparse
import csv
import shutil
import subprocess
from pathlib import Path

import numpy as np

from overflight.bundle.layout import STUDENT
from overflight.core.arrays import IGNORE, Mask
from overflight.core.scheme import load_scheme
from overflight.data.masks import read_mask, write_mask
from overflight.datasets.prepared import PreparedSplit, Subset
from overflight.evaluation.suggest import rank_for_labelling
from overflight.inference.ensemble import EnsembleSpec, MemberSpec
from overflight.inference.member import MemberRecord
from overflight.inference.onnx_model import OnnxNetwork, open_session
from overflight.inference.segmenter import Segmenter
from overflight.inference.settings import FuseSettings, TTASettings
from overflight.models.export import export_onnx
from overflight.models.network import Network
from overflight.training.dataset import CropDataset
from overflight.training.fit import fit_member
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings
from overflight_flows.workspace import Workspace
from recipe import HEAD

CORRUPTED_FRACTION = 0.05
INITIAL_TILE_COUNT, ADDED_TILE_COUNT = 20, 40
"""The tiles that are labelled at random to begin with, and those that each order adds."""


def corrupt_mask(corruption: str, mask: Mask, other_mask: Mask, class_count: int, rng: np.random.Generator) -> Mask:
    """Swap a class of the mask with another, shift it by 8 to 24 pixels, or take the other mask."""
    if corruption == "swapped":
        first_class = rng.choice(np.unique(mask[mask != IGNORE]))
        second_class = rng.choice(np.delete(np.arange(class_count), first_class))
        return np.asarray(
            np.select([mask == first_class, mask == second_class], [second_class, first_class], mask), np.uint8
        )
    shift = rng.uniform(8, 24) * np.exp(2j * np.pi * rng.random())
    return np.roll(mask, (round(shift.real), round(shift.imag)), (0, 1)) if corruption == "shifted" else other_mask


def benchmark_audit(options: argparse.Namespace) -> None:
    """Spoil some masks of train, run `overflight audit`, and count them in the top tenth of its ranking."""
    output_directory = options.out.resolve()
    scheme = load_scheme(options.classes)
    source = Path(shutil.copytree(options.source, output_directory / "source", copy_function=shutil.copyfile))
    table = [list(row.values()) for row in csv.DictReader(options.splits.read_text().splitlines())]
    train = [next((source / "masks").glob(f"{Path(row[0]).stem}.*")) for row in table if "train" in row]
    rng = np.random.default_rng(options.seed)
    corruptions = {}
    for index, (target_index, donor_index) in enumerate(
        rng.choice(len(train), (round(CORRUPTED_FRACTION * len(train)), 2), replace=False)
    ):
        corruptions[train[target_index].stem] = corruption = ("swapped", "shifted", "from another tile")[index % 3]
        masks = read_mask(train[target_index], scheme), read_mask(train[donor_index], scheme)
        write_mask(train[target_index], corrupt_mask(corruption, *masks, len(scheme.classes), rng), scheme)
    import_arguments = [
        "--classes",
        Path(options.classes).resolve(),
        "--splits",
        options.splits.resolve(),
        "--minutes",
        "0.75",
    ]
    subprocess.run(["overflight", "init", output_directory / "workspace", "--profile", "cpu"], check=True)
    for command in (["import", "folders", source, "--name", "set", *import_arguments], ["audit", "set"]):
        subprocess.run(["overflight", *command], cwd=output_directory / "workspace", check=True)
    reports = output_directory / "workspace/reports/set.folds"
    ranked, excluded = (
        [row["id"] for row in csv.DictReader((reports / name).read_text().splitlines())]
        for name in ("audit.csv", "exclude.csv")
    )
    top = ranked[: len(train) // 10]
    print(
        f"The top {len(top)} of {len(ranked)} hold {len(corruptions.keys() & top)} of {len(corruptions)} spoiled masks."
    )
    print(f"The {len(excluded)} proposed for exclusion hold {len(corruptions.keys() & excluded)}.")
    print("Ranks:", ", ".join(f"{ranked.index(name) + 1} ({corruption})" for name, corruption in corruptions.items()))


def _create_segmenter(network: Network, val: PreparedSplit, file: Path) -> Segmenter:
    export_onnx(network, val.sample_tiles(1), file, with_embedding=True)
    empty_hashes = dict.fromkeys(("data", "code", "key"), "")
    record = MemberRecord(
        classes=val.scheme.names, specialty=None, tile=val.tile, settings={}, seed=0, history=[], **empty_hashes
    )
    member = MemberSpec(record=record, views=TTASettings(views=("identity",)))
    student = EnsembleSpec(members={STUDENT: member}, fuse=FuseSettings(voting="soft"))
    return Segmenter(val.scheme, student, OnnxNetwork(open_session(file), network.backbone))


def benchmark_ranking(options: argparse.Namespace) -> None:
    """Train a head on a few tiles, add tiles in each order, train again, and score val."""
    prepared = Workspace(options.workspace).get_dataset_paths(options.name).prepared
    train, val = (PreparedSplit(prepared / split) for split in ("train", "val"))
    options.out.mkdir(parents=True, exist_ok=True)

    def train_head(images: list[int], seed: int, steps: int) -> tuple[Network, float]:
        subset = Subset([train], images)
        crops = CropDataset(
            subset, sample_class_locations(subset, seed), MemberSettings(**HEAD | {"steps": steps}), seed
        )
        checkpoint = options.out / "head.ckpt"
        checkpoint.unlink(missing_ok=True)
        network, history = fit_member(crops, val, checkpoint, token_cache_directory=options.out / "tokens")
        return network, 100 * history[-1].val_miou

    for seed in range(3):
        shuffled = np.random.default_rng(seed).permutation(len(train)).tolist()
        initial, pool = shuffled[:INITIAL_TILE_COUNT], shuffled[INITIAL_TILE_COUNT:]
        network, before = train_head(initial, seed, 150)
        segmenter = _create_segmenter(network, val, options.out / "head.onnx")
        predictions = (segmenter.segment_image(train.read_image(index)) for index in pool)
        measures = [(1 - prediction.confidence / 100, prediction.embeddings.mean(axis=0)) for prediction in predictions]
        suggested = [pool[pool_index] for pool_index in rank_for_labelling(*map(np.array, zip(*measures, strict=True)))]
        scores = [train_head(initial + added[:ADDED_TILE_COUNT], seed, 300)[1] for added in (suggested, pool)]
        print(
            f"Seed {seed}: val mIoU {before:.1f}, then {scores[0]:.1f} as suggested and {scores[1]:.1f} at random",
            flush=True,
        )


def main() -> None:
    """Run the `audit` or the `order` benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    audit_parser, order_parser = commands.add_parser("audit"), commands.add_parser("order")
    audit_parser.add_argument("source", type=Path)
    audit_parser.add_argument("--classes", required=True)
    audit_parser.add_argument("--splits", type=Path, required=True)
    audit_parser.add_argument("--seed", type=int, default=0)
    order_parser.add_argument("workspace", type=Path)
    order_parser.add_argument("name")
    for command, run in ((audit_parser, benchmark_audit), (order_parser, benchmark_ranking)):
        command.add_argument("--out", type=Path, required=True)
        command.set_defaults(run=run)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
