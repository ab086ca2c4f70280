"""The training dataset: an unbounded, indexable sequence of augmented crops."""

import random

import albumentations
import numpy as np

from overflight.core.arrays import IGNORE, Array, ImageArray, Mask
from overflight.core.errors import InputError
from overflight.datasets.prepared import PreparedSplit
from overflight.ops.resize import resize_image, resize_nearest
from overflight.training.augmentation import tilt_crop
from overflight.training.samplers import ClassBalancedSampler, CropWindow, TileSampler, sample_class_locations
from overflight.training.settings import MemberSettings, ResampleSettings


class CropDataset:
    """Augmented crops of `split`. The crop at an index depends only on `seed` and that index.

    Samples therefore never repeat across epochs or loader workers, and resuming needs no sampler state.
    """

    def __init__(self, split: PreparedSplit, class_locations: Array, member: MemberSettings, seed: int) -> None:
        self.split = split
        self.member = member
        self.seed = seed
        self.class_locations = class_locations
        self.sampler = (
            TileSampler(split, member) if member.tiles else ClassBalancedSampler(split, member, class_locations)
        )
        self.target_lookup = np.arange(256, dtype=np.uint8)
        """The training target for each scheme index, (256,) uint8. For a specialist, 1 for its classes, else 0."""
        if member.specialty:
            self.target_lookup[:IGNORE] = np.isin(
                self.target_lookup[:IGNORE], split.scheme.resolve_class_names(*member.specialty)
            )
        self.upright_fraction = 0.0
        """The fraction of crops that is neither rotated nor flipped vertically."""
        self._shapes = np.array(split.read_shapes())
        self._augment = _build_augmentation(member.resample, split.bands.count, can_rotate=not member.tokens.stored)

    def create_auxiliary_crops(
        self, split: PreparedSplit, member: MemberSettings, seed: int, sampling_fraction: float
    ) -> "CropDataset":
        """Return a dataset of the same type for the auxiliary `split`, which supplies `sampling_fraction` of crops."""
        return CropDataset(split, sample_class_locations(split, self.seed), member, seed)

    def __getitem__(self, index: int) -> tuple[Array, ...]:
        """Return the image, the mask and any additional layers of the crop at `index`."""
        return self.sample_crop(index)[1]

    def sample_crop(self, index: int) -> tuple[int, tuple[Array, ...]]:
        """Return the index in `split` of the image that supplies the crop at `index`, and the crop's layers."""
        rng = np.random.default_rng([self.seed, index])
        settings = self.member.resample
        window = self.sampler.sample_window(rng, index // self.member.batch)
        quarter_turns = int(rng.integers(4)) if settings.quarter_turns and window.can_rotate else 0
        flip_axes = tuple(axis for axis in (0, 1) if settings.flips and rng.random() < 0.5)
        if upright := bool(self.upright_fraction) and rng.random() < self.upright_fraction:
            quarter_turns = 0
            flip_axes = tuple(axis for axis in flip_axes if axis == 1)
        image, mask, *extra_layers = (
            np.flip(np.rot90(layer, quarter_turns), flip_axes).copy() for layer in self._read_layers(window)
        )
        if settings.tilt and rng.random() < settings.tilt:
            image, mask = tilt_crop(image, mask, rng, upright=upright)
        # Not `set_random_seed`, which gives every transform the same random sequence.
        self._augment.set_random_state(rng, random.Random(int(rng.integers(2**31))))
        augmented = self._augment(image=image, mask=mask)
        image, mask = np.ascontiguousarray(augmented["image"]), self.target_lookup[augmented["mask"]]
        return window.image_index, (image, mask, *extra_layers)

    def _read_layers(self, window: CropWindow) -> list[Array]:
        """Clamp `window` to its image, and return the cropped layers."""
        max_offset = np.maximum(self._shapes[window.image_index] - window.size_px, 0)
        top, left = np.clip(window.top_left, 0, max_offset)
        return list(self._read_crop(window.image_index, top, left, window.size_px))

    def _read_crop(self, image_index: int, top: int, left: int, size_px: int) -> tuple[ImageArray, Mask]:
        """Read the square of `size_px` at (`top`, `left`), pad it beyond the image, and resize it to the crop size."""
        mask = self.split.read_target(image_index)
        crop_size_px = self.member.crop
        window = np.s_[top : top + size_px, left : left + size_px]
        padding = [(0, size_px - length) for length in mask[window].shape]
        image = np.pad(self.split.read_pixels(image_index)[window], [*padding, (0, 0)], mode="symmetric")
        if self.member.resample.tilt:
            mask = np.pad(mask[window], padding, mode="symmetric")
        else:
            mask = np.pad(mask[window], padding, constant_values=IGNORE)
        return resize_image(image, (crop_size_px, crop_size_px)), resize_nearest(mask, (crop_size_px, crop_size_px))


def _build_augmentation(settings: ResampleSettings, band_count: int, *, can_rotate: bool) -> albumentations.Compose:
    jitter_strength = settings.colour_jitter
    probability = 0.8 * bool(settings.colour_jitter)
    jitter_range = (1 - jitter_strength, 1 + jitter_strength)
    if band_count == 3:
        colour_transform = albumentations.ColorJitter(
            jitter_range, jitter_range, jitter_range, (-jitter_strength / 10, jitter_strength / 10), p=probability
        )
    else:
        colour_transform = albumentations.RandomBrightnessContrast(jitter_strength / 2, jitter_strength, p=probability)
    if settings.lighting and band_count != 3:
        raise InputError(f"lighting needs three bands, and these images have {band_count}. Remove it.")
    hue_transforms = []
    if hue_shift := settings.hue_jitter:
        if band_count != 3:
            raise InputError(f"hue_jitter needs three bands, and these images have {band_count}. Remove it.")
        hue_transforms = [albumentations.ColorJitter((1, 1), (1, 1), (0.7, 1.8), (-hue_shift, hue_shift), p=1 / 3)]
    return albumentations.Compose(
        [
            albumentations.Rotate(15, fill_mask=IGNORE, p=settings.distortion * can_rotate),
            *hue_transforms,
            colour_transform,
            albumentations.GaussianBlur(p=settings.distortion, sigma_limit=(0.5, 1.5)),
            albumentations.GaussNoise((0.01, 0.04), p=settings.distortion),
        ]
    )
