"""Training on several datasets at once, with copy-paste augmentation across them.

Pasting part of one crop into another puts flooded streets into a dry context, and the reverse. The network then cannot
infer a pixel's flood state from the global appearance of the tile.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.errors import InputError
from overflight.datasets.auxiliary import AuxiliaryDataset, compute_primary_fraction
from overflight.training.augmentation import FloodSimulator, collect_textures, vary_lighting
from overflight.training.dataset import CropDataset
from overflight.training.output_targets import OutputTargets
from overflight.training.pseudo_labels import AUXILIARY_DIRECTORY_NAME, DisambiguatedSplit

_PASTE_SIZE_RANGE = (0.35, 0.8)
"""The range of a pasted rectangle's height and width, as fractions of the crop size."""
_FLOODED_SOURCE_PROBABILITY = 0.3
_OBLIQUE_UPRIGHT_FRACTION = 0.7


class MixedDataset:
    """Samples each crop from one of several datasets. The crop at an index depends only on the seed and that index.

    A mask value is a class index or, above those, the code of a partial label: an index into `label_sets`.
    """

    def __init__(
        self,
        primary_dataset: CropDataset,
        auxiliary_datasets: Sequence[AuxiliaryDataset] = (),
        pseudo_label_directory: Path | None = None,
    ) -> None:
        """For a student, `pseudo_label_directory` has the disambiguated labels of `auxiliary_datasets`."""
        self.primary_dataset = primary_dataset
        self.auxiliary_datasets = list(auxiliary_datasets)
        member = primary_dataset.member
        scheme = primary_dataset.split.scheme
        self.label_sets: list[Array] = list(np.eye(2 if member.specialty else len(scheme.classes), dtype=bool))
        """The outputs that each code allows."""
        base_settings = member.model_copy(update={"specialty": None, "tiles": None})
        self._datasets = [primary_dataset]
        for dataset_index, auxiliary_dataset in enumerate(auxiliary_datasets, 1):
            train = auxiliary_dataset.load_split("train")
            if pseudo_label_directory:
                train = DisambiguatedSplit(
                    train.directory, pseudo_label_directory / AUXILIARY_DIRECTORY_NAME / auxiliary_dataset.name
                )
            zoom = auxiliary_dataset.compute_zoom(primary_dataset.split)
            scales = tuple(zoom * scale for scale in member.resample.scales)
            settings = base_settings.model_copy(
                update={"resample": member.resample.model_copy(update={"classes": None, "scales": scales})}
            )
            crops = primary_dataset.create_auxiliary_crops(
                train, settings, primary_dataset.seed + dataset_index, auxiliary_dataset.settings.share
            )
            crops.upright_fraction = _OBLIQUE_UPRIGHT_FRACTION if auxiliary_dataset.settings.oblique else 0
            label_sets = [*auxiliary_dataset.class_map.allowed, *np.eye(len(scheme.classes), dtype=bool)]
            crops.target_lookup[: len(label_sets)] = [self._encode_label_set(label_set) for label_set in label_sets]
            self._datasets.append(crops)
        self._sampling_fractions = [
            compute_primary_fraction(self.auxiliary_datasets),
            *(auxiliary_dataset.settings.share for auxiliary_dataset in auxiliary_datasets),
        ]
        self._flooded_crops = None
        if member.resample.paste and scheme.flooded_indices:
            resample = member.resample.model_copy(
                update={"rare_share": 1, "classes": tuple(scheme.names[i] for i in scheme.flooded_indices)}
            )
            self._flooded_crops = CropDataset(
                primary_dataset.split,
                primary_dataset.class_locations,
                base_settings.model_copy(update={"resample": resample}),
                primary_dataset.seed,
            )
            self._flooded_crops.target_lookup = primary_dataset.target_lookup
        self._flood_simulator = self._build_flood_simulator() if member.resample.flood else None
        water_types = ["flood", *(dataset.settings.water for dataset in auxiliary_datasets)]
        self._output_targets = [
            OutputTargets(crops.split, scheme, self.label_sets, water)
            for crops, water in zip(self._datasets, water_types, strict=True)
            if member.outputs
        ]

    def _build_flood_simulator(self) -> FloodSimulator:
        split = self.primary_dataset.split
        scheme = split.scheme
        water_indices = scheme.get_kind_indices("water")
        flood_splits = [
            dataset.load_split("train") for dataset in self.auxiliary_datasets if dataset.settings.water == "flood"
        ]
        water_textures = [
            texture
            for source in (split, *flood_splits)
            for texture in collect_textures(source, source.scheme.get_kind_indices("water"))
        ]
        if not (water_textures and water_indices and all(map(scheme.has_flooded_class, ("road", "building")))):
            raise InputError(
                "resample.flood needs classes for flooded roads and buildings, and training images with open water at "
                "least 48 pixels wide. Remove it."
            )
        pixel_counts = split.read_class_counts().sum(axis=0)
        ground_indices = [index for index in scheme.get_kind_indices("other") if index not in scheme.canopy_indices]
        ground_indices = sorted(ground_indices, key=pixel_counts.__getitem__)[-1:]
        submerged_road = np.isin(np.arange(len(scheme.classes)), scheme.surface_water_indices)
        return FloodSimulator(
            scheme,
            water_textures,
            collect_textures(split, ground_indices),
            max(ground_indices, default=IGNORE),
            self._encode_label_set(submerged_road),
        )

    @property
    def building_codes(self) -> list[int]:
        """The mask values that allow only building classes."""
        scheme = self.primary_dataset.split.scheme
        outputs = self.primary_dataset.target_lookup[: len(scheme.classes)]
        non_building_outputs = np.delete(outputs, scheme.get_kind_indices("building"))
        return [code for code, allowed in enumerate(self.label_sets) if not allowed[non_building_outputs].any()]

    def _encode_label_set(self, allowed: Array) -> int:
        """Return the code of `allowed`, (classes,) bool, adding it if new. For a specialist, `IGNORE` if ambiguous."""
        if self.primary_dataset.member.specialty:
            target_values = set(self.primary_dataset.target_lookup[: len(allowed)][allowed].tolist())
            return target_values.pop() if len(target_values) == 1 else IGNORE
        for code, label_set in enumerate(self.label_sets):
            if np.array_equal(label_set, allowed):
                return code
        if len(self.label_sets) == IGNORE:
            raise InputError(f"this dataset and those in 'extra' have over {IGNORE} distinct labels. Remove a dataset.")
        self.label_sets.append(allowed)
        return len(self.label_sets) - 1

    def _sample_crop(self, rng: Generator, index: int) -> tuple[Array, ...]:
        dataset_index = (
            int(rng.choice(len(self._datasets), p=self._sampling_fractions)) if self.auxiliary_datasets else 0
        )
        return self._read_crop(self._datasets[dataset_index], dataset_index, index, rng)

    def _read_crop(self, crops: CropDataset, dataset_index: int, index: int, rng: Generator) -> tuple[Array, ...]:
        member = self.primary_dataset.member
        image_index, (image, mask, *extra_layers) = crops.sample_crop(index)
        targets = {
            name: self._output_targets[dataset_index].compute_target(name, mask, image_index) for name in member.outputs
        }
        if self._flood_simulator and rng.random() < member.resample.flood and self._flood_simulator.can_cover(mask):
            flood_water = self._flood_simulator.cover_ground(image, mask, rng)
            if "flood_water" in targets:
                targets["flood_water"][flood_water] = 1
        return image, mask, *extra_layers, *([np.dstack([*targets.values()])] if targets else [])

    def __getitem__(self, index: int) -> tuple[Array, ...]:
        """Return the image, (crop, crop, bands) uint8, the mask and any additional layers of the crop at `index`.

        If the member has `outputs`, the last layer has their targets, (crop, crop, outputs).
        """
        member = self.primary_dataset.member
        rng = np.random.default_rng([self.primary_dataset.seed, index, 1])
        layers = self._sample_crop(rng, index)
        if rng.random() < member.resample.paste:
            # An index beyond the last step, so that the source is never a crop of the same batch.
            source_index = index + member.steps * member.batch
            use_flooded_source = self._flooded_crops and rng.random() < _FLOODED_SOURCE_PROBABILITY
            _paste_rectangle(
                self._read_crop(self._flooded_crops, 0, source_index, rng)
                if self._flooded_crops and use_flooded_source
                else self._sample_crop(rng, source_index),
                layers,
                rng,
            )
        if member.resample.lighting and rng.random() < member.resample.lighting:
            return vary_lighting(layers[0], rng), *layers[1:]
        return layers


def _paste_rectangle(source_layers: Sequence[Mask], target_layers: Sequence[Mask], rng: Generator) -> None:
    """Copy a rectangle from the centre of `source_layers` to a random position in `target_layers`, in place."""
    crop_size_px = len(target_layers[0])
    size = np.rint(crop_size_px * rng.uniform(*_PASTE_SIZE_RANGE, 2)).astype(int)
    source_window, target_window = (
        tuple(slice(start, start + length) for start, length in zip(corner, size, strict=True))
        for corner in ((crop_size_px - size) // 2, rng.integers(crop_size_px - size + 1))
    )
    for source_layer, target_layer in zip(source_layers, target_layers, strict=True):
        target_layer[target_window] = source_layer[source_window]
