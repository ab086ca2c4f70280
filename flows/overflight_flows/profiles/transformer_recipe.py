"""The recipe of the packaged flood model: DINOv2-base teachers, and a DINOv2-small student that maps on a laptop."""

from dataclasses import dataclass
from typing import Any

from overflight_flows.profiles.fingerprint import DatasetFingerprint

RawSettings = dict[str, Any]

TEACHER_ENCODER = "vit_base_patch14_reg4_dinov2.lvd142m"
_WIDE_SCALES = [0.42, 0.5, 0.6, 0.72, 0.85, 1, 1, 1.15, 1.4, 1.7, 2.1]
_GPU_BATCH, _GPU_CROP_PX = 32, 384
# Megapixels per minute on one H100, estimated from the networks' arithmetic and not measured.
_GPU_TEACHER_THROUGHPUT, _GPU_STUDENT_THROUGHPUT = 4000, 8000
_GPU_TEACHER_FRACTION = 0.2
_MAX_GPU_EPOCHS = 600


def build_flood_augmentation(fingerprint: DatasetFingerprint) -> RawSettings:
    """Return the `resample` keys with which a flood model holds at other scales, tilts and lighting."""
    settings: RawSettings = {"scales": _WIDE_SCALES, "colour_jitter": 0.25, "paste": 0.25, "tilt": 0.6}
    return settings | ({"hue_jitter": 0.05, "lighting": 0.7} if fingerprint.imported.dataset.bands.count == 3 else {})


def build_flood_student(fingerprint: DatasetFingerprint) -> RawSettings:
    """Return the student's settings, without its schedule."""
    scheme = fingerprint.imported.dataset.scheme
    settings: RawSettings = {
        "family": "vit",
        "tokens": {"cnn": "plain", "depth": 10, "side": 21, "frozen": 2, "rate": 0.02},
        "outputs": ["flood_water", *(["building_border"] if scheme.get_kind_indices("building") else [])],
        "weight_decay": 0.05,
        "int8": True,
        "truth_share": 1,  # Labels that are sampled from a teacher have ragged outlines, which would blur the borders.
    }
    water_fraction = fingerprint.statistics.fractions[scheme.get_kind_indices("water")].sum()
    can_simulate = water_fraction > 0.02 and all(map(scheme.has_flooded_class, ("road", "building")))
    return settings | ({"resample": {"flood": 0.15}} if can_simulate else {})


@dataclass(frozen=True)
class GpuBudget:
    """Divides `minutes` of training on one GPU between two teachers and their student."""

    fingerprint: DatasetFingerprint
    minutes: float

    @property
    def members(self) -> dict[str, RawSettings]:
        """A frozen teacher keeps the classes that partial labels leave open, and a fine-tuned one fits the labels."""
        teacher = {"family": "vit", "encoder": TEACHER_ENCODER, "width": 128, "weight_decay": 0.05}
        schedule = self._build_schedule(_GPU_TEACHER_FRACTION, _GPU_TEACHER_THROUGHPUT)
        return {
            "frozen": teacher | {"tokens": {"cnn": "plain", "frozen": 12}} | schedule,
            "tuned": teacher | {"tokens": {"cnn": "plain", "frozen": 4, "rate": 0.015}} | schedule,
        }

    @property
    def student(self) -> RawSettings:
        settings: RawSettings = {"family": "vit", "tokens": {"cnn": "plain", "frozen": 2, "rate": 0.02}, "int8": True}
        if self.fingerprint.imported.dataset.scheme.flooded_indices:
            settings = build_flood_student(self.fingerprint)
        schedule = self._build_schedule(1 - 2 * _GPU_TEACHER_FRACTION, _GPU_STUDENT_THROUGHPUT)
        return settings | schedule | {"megapixels": 10_000}

    def _build_schedule(self, fraction: float, throughput: float) -> RawSettings:
        shorter_side_px = min(*self.fingerprint.imported.median_shape, self.fingerprint.max_side or _GPU_CROP_PX)
        crop_px = min(_GPU_CROP_PX, max(64, shorter_side_px // 32 * 32))
        steps = fraction * self.minutes * throughput * 1e6 / (crop_px**2 * _GPU_BATCH)
        steps = max(
            10, int(round(min(steps, self.fingerprint.compute_steps(_MAX_GPU_EPOCHS, crop_px, _GPU_BATCH)), -1))
        )
        epochs = min(max(steps // 4000, 1), 10)
        return {"crop": crop_px, "batch": _GPU_BATCH, "steps": steps, "epochs": epochs, "learning_rate": 0.002}
