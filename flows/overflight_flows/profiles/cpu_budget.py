"""The time budget of the `cpu` profile: network settings, with the step counts that their time fractions allow.

A land-cover model has several heads on the tokens of one frozen transformer, which differ in sampling, scale and loss.
They share half of the time, and the best is trained further as the student for the other half. A flood model has the
recipe of the packaged one, with a single frozen teacher. A dataset too large for a transformer gets FPNs.

Land cover has no CNN or fine-tuned transformer as a member: on WHDLD's validation set neither adds more than a second
head.
"""

from dataclasses import dataclass
from functools import cached_property

from overflight.ops.resize import compute_downscaled_shape
from overflight_flows.profiles.fingerprint import DatasetFingerprint
from overflight_flows.profiles.transformer_recipe import TEACHER_ENCODER, RawSettings, build_flood_student

# Throughputs in megapixels per minute on two cores.
_VIT_INFERENCE_THROUGHPUT, _HEAD_THROUGHPUT, _VIT_TRAINING_THROUGHPUT, _CNN_THROUGHPUT = 40, 84, 17, 75
_VIT_INT8_THROUGHPUT = 78
"""The throughput of the frozen transformer, quantised to int8."""
_FLOOD_STUDENT_THROUGHPUT = 30
_BASE_ENCODER_COST = 3.5
"""The inference time of DINOv2-base, relative to DINOv2-small."""
_SPECIALIST_FRACTION = 0.08
_STUDENT_FRACTION = 0.5
_MIN_HEAD_MINUTES = 0.5
_SHORT_SCHEDULE_STEPS = 600
_MAX_CACHING_FRACTION = 0.35
"""The maximum fraction of the heads' time that is spent on caching tokens."""
_MAX_CACHED_MEGAPIXELS = 250
"""The tokens of this many megapixels take 2 to 4 GB of disk."""
_MAX_EPOCHS = 60
_LEARNING_RATES = {"learning_rate": 0.002, "encoder_rate": 0.5}


@dataclass(frozen=True)
class CpuBudget:
    """Divides `minutes` of training time among the networks. Every `fraction` is relative to `minutes`."""

    fingerprint: DatasetFingerprint
    minutes: float
    added_specialists: list[str] | None
    """The names of the specialists for classes that the base lacks, which the student must learn too. None without a
    base.
    """

    @property
    def members(self) -> dict[str, RawSettings]:
        if self.added_specialists is not None:
            return dict.fromkeys(self.added_specialists, self.specialist)
        rare_kinds = self.fingerprint.rare_linear_kinds
        if self._has_small_student:
            first_fraction = 0.42 - _SPECIALIST_FRACTION * len(rare_kinds)
            members = {"fpn-wide": self._build_fpn(first_fraction, 256), "fpn": self._build_fpn(0.18, 224)}
        elif self._has_flood_classes:
            members = {"vit": self._build_frozen_vit(0.35)}
        else:
            members = self._build_heads()
        return members | {kind: {"class": kind} | self.specialist for kind in rare_kinds}

    @property
    def specialist(self) -> RawSettings:
        """A specialist's settings. Those of added classes split the members' time.

        Each of those is the only predictor of its class, so it must generalise well.
        """
        fraction = 0.5 / len(self.added_specialists) if self.added_specialists else _SPECIALIST_FRACTION
        if self.added_specialists and self._view_fraction <= 2 * fraction:
            return self._build_finetuned_vit(fraction)
        if not self.added_specialists and not self._has_small_student:
            return self._build_head(fraction)
        return {"family": "fpn"} | self._build_schedule(fraction, _CNN_THROUGHPUT, 160, 12, epochs=3)

    @property
    def student(self) -> RawSettings:
        """The student's settings. It is initialised from the best member with the same architecture."""
        scaled_minutes = self.minutes * self._downscale_factor**2
        if self._has_small_student:
            return self._build_fpn(0.22, 224) | {"megapixels": round(3 * scaled_minutes)}
        if self._has_flood_classes:
            schedule = self._build_schedule(0.5, _FLOOD_STUDENT_THROUGHPUT, 256, 6, epochs=2)
            return (
                build_flood_student(self.fingerprint)
                | schedule
                | {"encoder_rate": 1, "megapixels": round(self.minutes)}
            )
        if self.added_specialists is None and len(self.members) == 1:  # The only member used the whole budget.
            return self._build_head(0) | {"epochs": 1, "learning_rate": 0.0001, "megapixels": 0}
        fraction = _STUDENT_FRACTION * self._heads_fraction if self.added_specialists is None else 0.4
        return self._build_head(fraction) | {"learning_rate": 0.002, "megapixels": round(6 * scaled_minutes)}

    @property
    def tile(self) -> int:
        """The tile size in pixels. Attention is quadratic in the token count, and small tiles need less padding."""
        return 512 if self._has_small_student or self._has_flood_classes else 256 * self._downscale_factor

    @property
    def views(self) -> dict[str, RawSettings]:
        """Reduced TTA views for members that rerun their transformer for each view, if four exceed the budget."""
        views = (
            ["identity", "rot180"]
            if self._view_fraction <= 0.06 and self.fingerprint.has_arbitrary_heading
            else ["identity"]
        )
        slow_members = [
            name for name, member in self.members.items() if member["family"] == "vit" and "tokens" not in member
        ]
        return {name: {"views": views} for name in slow_members if self._view_fraction > 0.03}

    def _build_heads(self) -> dict[str, RawSettings]:
        get_classes = self.fingerprint.imported.dataset.scheme.get_kind_indices
        variants: dict[str, RawSettings] = {
            "vit": {},
            "vit-fine": {"zoom": 2, "crop": 64 * self._downscale_factor, "batch": 4},
        }
        variants["vit-uniform"] = {"resample": {"rare_share": 0}}
        if self.fingerprint.statistics.fractions[get_classes("road")].any():
            variants["vit-roads"] = {"loss": {"cross_entropy": 1, "dice": 1, "skeleton_recall": 0.2}}
        fraction = (1 - _STUDENT_FRACTION) * self._heads_fraction
        head_count = min(int(fraction * self.minutes / _MIN_HEAD_MINUTES), len(variants))
        if head_count < 2:
            return {"vit": self._build_head(fraction if self.fingerprint.rare_linear_kinds else self._heads_fraction)}
        heads = {name: self._build_head(fraction / head_count) | variants[name] for name in list(variants)[:head_count]}
        if heads["vit"]["steps"] > 2 * _SHORT_SCHEDULE_STEPS:
            # If val has other scenes than train, a head with a short schedule generalises best.
            heads["vit-brief"] = heads["vit"] | {"steps": _SHORT_SCHEDULE_STEPS, "epochs": 1}
        return heads

    @property
    def _token_throughput(self) -> float:
        """Training megapixels per minute through the frozen transformer, allowing for tile overlap in large images."""
        shape = compute_downscaled_shape(self.fingerprint.imported.median_shape, self.fingerprint.max_side)
        return _VIT_INT8_THROUGHPUT * self._downscale_factor**2 / (1 if max(shape) <= self.tile else 1.5)

    @property
    def _cached_megapixels(self) -> float:
        """The maximum number of training megapixels whose tokens are cached for the heads."""
        budget_megapixels = round(_MAX_CACHING_FRACTION * self._token_throughput * self.minutes, 1)
        return min(max(budget_megapixels, 0.1), _MAX_CACHED_MEGAPIXELS * self._downscale_factor**2)

    @property
    def _heads_fraction(self) -> float:
        """The fraction of `minutes` that remains for the multi-class heads and the student."""
        cached_megapixels = min(self._cached_megapixels, self.fingerprint.estimate_megapixels("train"))
        caching_fraction = cached_megapixels / (self._token_throughput * self.minutes)
        return 1 - caching_fraction - _SPECIALIST_FRACTION * len(self.fingerprint.rare_linear_kinds)

    def _build_head(self, fraction: float) -> RawSettings:
        tokens = {"side": 16 * self._downscale_factor, "cnn": "mobilenet-short", "stored": self._cached_megapixels}
        training = self._build_schedule(fraction, _HEAD_THROUGHPUT, 96 * self._downscale_factor, 8, epochs=3)
        # Long training can overfit the training scenes, so more checkpoints are compared on val.
        training["epochs"] = min(max(training["steps"] // _SHORT_SCHEDULE_STEPS, 3), 8)
        return {"family": "vit", "tokens": tokens} | training | {"learning_rate": 0.003, "weight_decay": 0.05}

    @property
    def _has_small_student(self) -> bool:
        return self._view_fraction > 1

    @property
    def _has_flood_classes(self) -> bool:
        return bool(self.fingerprint.imported.dataset.scheme.flooded_indices)

    @property
    def _downscale_factor(self) -> int:
        return round(1 / self.fingerprint.zoom)

    @property
    def _inference_megapixels(self) -> float:
        """The megapixels that transformer inference processes in `minutes`."""
        return _VIT_INFERENCE_THROUGHPUT * self._downscale_factor**2 * self.minutes

    @cached_property
    def _view_fraction(self) -> float:
        """The fraction of `minutes` that one transformer pass over val and test takes, including tile overlap."""
        return 2 * self.fingerprint.estimate_megapixels("val", "test") / self._inference_megapixels

    def _build_frozen_vit(self, fraction: float) -> RawSettings:
        """Return a head on DINOv2-base, or on DINOv2-small if scoring with the larger would take over `fraction`."""
        uses_base = _BASE_ENCODER_COST * self._view_fraction <= fraction
        affordable_megapixels = self._token_throughput * self.minutes / (_BASE_ENCODER_COST if uses_base else 1)
        cached_megapixels = max(round(_MAX_CACHING_FRACTION * fraction * affordable_megapixels, 1), 0.1)
        fraction -= min(cached_megapixels, self.fingerprint.estimate_megapixels("train")) / affordable_megapixels
        settings: RawSettings = {"family": "vit"} | ({"encoder": TEACHER_ENCODER} if uses_base else {})
        settings["tokens"] = {"side": 16 * self._downscale_factor, "stored": cached_megapixels}
        return settings | self._build_schedule(fraction, _HEAD_THROUGHPUT, 256, 6, epochs=2)

    def _build_finetuned_vit(self, fraction: float) -> RawSettings:
        return self._build_zoomed_network("vit", fraction, _VIT_TRAINING_THROUGHPUT, 256, 4, epochs=2)

    def _build_fpn(self, fraction: float, crop_size: int) -> RawSettings:
        return self._build_zoomed_network("fpn", fraction, _CNN_THROUGHPUT, crop_size, 6, epochs=3)

    def _build_zoomed_network(
        self, family: str, fraction: float, throughput: float, crop_size: int, batch_size: int, epochs: int
    ) -> RawSettings:
        settings: RawSettings = (
            {"family": family, "zoom": self.fingerprint.zoom} if self._downscale_factor > 1 else {"family": family}
        )
        return settings | self._build_schedule(
            fraction, throughput * self._downscale_factor**2, crop_size * self._downscale_factor, batch_size, epochs
        )

    def _build_schedule(
        self, fraction: float, throughput: float, crop_size: int, batch_size: int, epochs: int
    ) -> RawSettings:
        """Return the steps that fit `fraction` at `throughput`, capped so that a small dataset is not over-repeated."""
        budget_steps = fraction * self.minutes * throughput * 1e6 / (crop_size**2 * batch_size)
        steps = max(
            10,
            int(
                round(
                    min(budget_steps, max(self.fingerprint.compute_steps(_MAX_EPOCHS, crop_size, batch_size), 300)), -1
                )
            ),
        )
        return {"crop": crop_size, "batch": batch_size, "steps": steps, "epochs": epochs} | _LEARNING_RATES
