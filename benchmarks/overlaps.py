"""Compare the overlaps that import found with the groups that a set was given.

    python benchmarks/overlaps.py DATASET GROUPS.csv

DATASET is an imported set, such as data/floodnet in a workspace. The search for overlaps never reads the table.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

from overflight.datasets.dataset import load_dataset
from overflight.importers.splits import merge_groups


def main() -> None:
    """Print the share of grouped photos that are joined to another of their group, and what else was joined."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("groups", type=Path)
    options = parser.parse_args()
    dataset = load_dataset(options.dataset)
    with options.groups.open(encoding="utf-8-sig") as file:
        expected_groups = {row["id"]: row["group"] for row in csv.DictReader(file)}
    indices = {sample.id: index for index, sample in enumerate(dataset.samples)}
    pairs = [(indices[first], indices[second]) for first, second in dataset.overlaps]
    detected_groups = dict(zip(indices, merge_groups(list(indices), pairs), strict=True))
    sizes = Counter(expected_groups.values())
    joint_counts = Counter((expected_groups[name], detected_groups[name]) for name in indices)
    rejoined = [
        joint_counts[expected_groups[name], detected_groups[name]] > 1
        for name in indices
        if sizes[expected_groups[name]] > 1
    ]
    print(f"Rejoined {sum(rejoined)} of {len(rejoined)} grouped photos: {sum(rejoined) / len(rejoined):.1%}")
    cross_group_count = sum(expected_groups[first] != expected_groups[second] for first, second in dataset.overlaps)
    print(f"Of {len(pairs)} pairs found, {cross_group_count} join photos that the table keeps apart")


if __name__ == "__main__":
    main()
