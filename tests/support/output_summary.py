"""Summaries of a stage's output files that are equal, within a tolerance, on every CPU.

A summary ignores messages, hashes, timings and rendered pages, since a change to those must retrain nothing.
"""

import json
import re
from collections import defaultdict

import numpy as np
import onnx
from PIL import Image
from safetensors.numpy import load_file

from overflight.core.files import hash_values

IGNORED_KEY_PATTERN = re.compile(r".*seconds|code_version|megabytes")
IGNORED_TEXT_PATTERN = re.compile(r"[0-9a-f]{16,}|.*\s.*", re.DOTALL)


def iterate_leaves(value, key_path=""):
    """Yield (key path, leaf) for the parsed JSON `value`."""
    if isinstance(value, dict):
        for key, child in value.items():
            # A network's record repeats its settings, and a new setting need not change its weights.
            if not IGNORED_KEY_PATTERN.fullmatch(key) and not (key == "settings" and "history" in value):
                yield from iterate_leaves(child, f"{key_path}/{key}")
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from iterate_leaves(child, f"{key_path}/{index}")
    else:
        yield key_path, value


def read_values(path):
    """Return the (key path, value) pairs in the file `path`. A value is text, None, a number or an array."""
    if path.suffix == ".json":
        return list(iterate_leaves(json.loads(path.read_text())))
    if path.suffix == ".npy":
        return [("", np.load(path))]
    if path.suffix == ".npz":
        return list(np.load(path).items())
    if path.suffix == ".png":
        return [("", np.asarray(Image.open(path)))]
    if path.suffix == ".safetensors":
        return [(name, str(weights.shape)) for name, weights in sorted(load_file(path).items())]
    if path.suffix == ".onnx":
        graph = onnx.load(path).graph
        return [(tensor.name, None) for tensor in (*graph.input, *graph.output)]
    return []


def summarise_files(root, paths):
    """Return [structure hash, magnitude] for each kind of file in `paths`, by its path relative to `root`.

    Files whose names differ only in digits are one kind. The structure is the key paths, shapes and identifiers, and
    the magnitude is the sum of log(1 + |x|) over all numbers, with each array counted by its mean.
    """
    structures, magnitudes = defaultdict(list), defaultdict(float)
    for path in sorted(paths):
        kind = re.sub(r"\d+", "N", path.relative_to(root).as_posix())
        structures[kind].append(path.name)
        for key_path, value in read_values(path):
            if value is None or isinstance(value, str):
                is_ignored = value and path.suffix == ".json" and IGNORED_TEXT_PATTERN.fullmatch(value)
                structures[kind].append([key_path, "" if is_ignored else value])
            else:
                array = np.asarray(value)
                structures[kind].append([key_path, array.shape])
                if array.size and array.dtype.kind in "biuf":
                    magnitudes[kind] += float(np.log1p(np.abs(np.nan_to_num(array.astype(float)))).mean())
    return {kind: [hash_values(structure)[:8], round(magnitudes[kind], 5)] for kind, structure in structures.items()}
