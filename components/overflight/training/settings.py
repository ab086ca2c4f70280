"""Settings for sampling and training. This module does not import PyTorch."""

from itertools import accumulate, pairwise
from math import lcm
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from overflight.core.scheme import Scheme
from overflight.core.settings import Settings, ensure_list
from overflight.core.user_code import is_import_path, validate_name_or_import_path
from overflight.inference.settings import Scales
from overflight.models.registry import load_families
from overflight.models.settings import NetworkSettings

LOSSES = ("cross_entropy", "dice", "focal", "lovasz", "skeleton_recall")
LossName = Annotated[str, AfterValidator(lambda name: validate_name_or_import_path(name, LOSSES))]
ClassNames = Annotated[tuple[str, ...], BeforeValidator(ensure_list), Field(min_length=1)]
"""Classes or kinds, as `Scheme.resolve_class_names` takes them."""
_STUDENT_FAMILIES = [name for name, family in load_families().items() if family.can_be_student]
Weight = Annotated[float, Field(gt=0)]


class ResampleSettings(Settings):
    """The sampling and augmentation of training crops."""

    rare_share: float = Field(default=0.6, ge=0, le=1)
    """The fraction of crops that is sampled around a pixel of a uniformly drawn class. The rest lie anywhere."""
    classes: ClassNames | None = None
    """The classes to sample from. By default, every scored class."""
    scales: Scales = (0.75, 0.875, 1, 1.125, 1.25)
    """Each crop is scaled by one of these factors, selected at random."""
    flips: bool = True
    """Whether crops are flipped at random."""
    quarter_turns: bool = True
    """Whether crops are rotated by random multiples of 90 degrees."""
    colour_jitter: float = Field(default=0.2, ge=0, le=0.9)
    """The largest relative change of brightness, contrast and saturation."""
    hue_jitter: float = Field(default=0, ge=0, le=0.5)
    """The maximum hue shift, as a fraction of the colour circle. It applies to a third of the crops, and needs three
    bands.
    """
    distortion: float = Field(default=0, ge=0, le=1)
    """The probability of each of three augmentations: a rotation by up to 15 degrees, blur, and noise."""
    paste: float = Field(default=0, ge=0, le=1)
    """The probability that a rectangle of another crop, from any dataset, is pasted into a crop."""
    tilt: float = Field(default=0, ge=0, le=1)
    """The probability that a crop is rotated by any angle and seen from a tilted camera. Above 0, an image that is
    smaller than the crop is mirrored together with its mask.
    """
    lighting: float = Field(default=0, ge=0, le=1)
    """The probability that a crop gets another exposure, white balance and haze, and perhaps shadows, blur or JPEG
    artefacts. It needs three bands.
    """
    flood: float = Field(default=0, ge=0, le=1)
    """The probability that the ground of a dry, fully labelled crop is covered with water from another training image.
    The scheme needs water, flooded roads and flooded buildings.
    """


class CurriculumStage(Settings):
    """One stage of a curriculum."""

    negatives: float = Field(ge=0)
    """The number of negative tiles sampled per positive tile, limited to the number available."""
    length: Weight = 1
    """The member's steps are divided among the stages in proportion to their lengths."""


class TileSettings(Settings):
    """The BDCI winner's sampling: whole tiles, which are positive if they contain one of `classes`."""

    classes: ClassNames | None = None
    """The classes that make a tile positive. By default, a specialist's own class."""
    min_share: float = Field(default=0.01, ge=0, lt=1)
    """A tile is positive if one of those classes covers more than this fraction of it. Only positive tiles are rescaled
    and rotated.
    """
    repeats: float = Field(default=8, ge=1)
    """The sampling probability of a positive tile, relative to that of a negative tile."""
    curriculum: tuple[CurriculumStage, ...] = ()
    """Stages with different fractions of negative tiles, instead of `repeats`. Each continues from the previous stage's
    weights.
    """
    stage_rate: float = Field(default=0.1, gt=0, le=1)
    """Each stage's learning rate, relative to that of the stage before."""

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if self.curriculum:
            self.reject_unused_settings(["repeats"], "with a curriculum")
        else:
            self.reject_unused_settings(["stage_rate"], "without a curriculum")
        return self


class MemberSettings(NetworkSettings):
    """One member of an ensemble."""

    specialty: ClassNames | None = Field(default=None, alias="class")
    """A class, a kind, or a list of them. It makes the member a binary specialist for those classes."""
    resample: ResampleSettings = ResampleSettings()
    """Keys that are set here override the dataset's `resample`."""
    extra: Annotated[tuple[str, ...], BeforeValidator(ensure_list)] | None = None
    """The auxiliary datasets in the dataset's `extra` that this network trains on. By default, all."""
    tiles: TileSettings | None = None
    """Samples whole tiles as the BDCI 2020 winner did, instead of the class-balanced crops of `resample`."""
    loss: dict[LossName, Weight] = Field(default={"cross_entropy": 1, "dice": 1}, min_length=1)
    """One loss, a list, or a map from losses to weights: `cross_entropy`, `dice`, `focal`, `lovasz`, `skeleton_recall`
    (on the centre lines of road and water), or the import path of your own."""
    class_weights: Literal["none", "enet"] | dict[str, Weight] = "none"
    """The class weights of cross-entropy and focal loss: `none`, `enet` for 1 / ln(1.02 + the class's fraction of the
    pixels), or a map from classes to weights.
    """
    border_weight: float = Field(default=1, ge=1, le=100)
    """The weight, in cross-entropy and focal loss, of gaps of under 15 pixels between buildings. It keeps adjacent
    buildings separate.
    """
    auxiliary_loss: float = Field(default=0.4, ge=0)
    """The weight of cross-entropy on the auxiliary head of OCRNet and GINet."""
    steps: int = Field(default=1000, ge=1)
    """The number of optimiser steps."""
    epochs: int = Field(default=5, ge=1)
    """The number of equal intervals into which the steps are divided. Each ends with validation and a checkpoint, and
    the best on the validation set is kept.
    """
    batch: int = Field(default=8, ge=1)
    """The batch size in crops."""
    crop: int = Field(default=256, ge=64, le=4096)
    """The height and width of a crop, in pixels at the working resolution."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """AdamW, or SGD with a momentum of 0.9."""
    schedule: Literal["cosine", "poly"] = "cosine"
    """The decay of the learning rate, after a warm-up over 5% of the steps. `poly` has the power 0.9."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """The peak learning rate."""
    encoder_rate: float = Field(default=1, gt=0, le=1)
    """The encoder's learning rate, relative to `learning_rate`. For a `vit`, it is that of the CNN."""
    weight_decay: float = Field(default=0.01, ge=0, le=1)
    """The optimiser's weight decay."""
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto"
    """`auto` selects mixed precision on an NVIDIA GPU, and for a trainable transformer on a CPU with bfloat16
    instructions.
    """
    devices: int = Field(default=1, ge=1, le=64)
    """The number of GPUs, or of CPU processes, across which each batch is split."""
    start: str | None = Field(default=None, min_length=1)
    """A bundle's directory, or `default` for the packaged model. Training starts from its student's weights, with
    outputs matched by class name.
    """

    @field_validator("loss", mode="before")
    @classmethod
    def _parse_loss_weights(cls, value: Any) -> Any:
        value = ensure_list(value)
        return dict.fromkeys(map(str, value), 1) if isinstance(value, list) else value

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        unused_keys = [key for key in ("auxiliary_loss", "encoder_rate") if not self.accepts_key(key)]
        self.reject_unused_settings(unused_keys, f"on the family {self.family}")
        if not {"cross_entropy", "focal"} & self.loss.keys():
            self.reject_unused_settings(["class_weights", "border_weight"], "without cross_entropy or focal in 'loss'")
        if self.specialty:
            self.reject_unused_settings(["outputs"], "on a specialist")
            self.resample.reject_unused_settings(["flood"], "on a specialist")
            self.resample.reject_unused_settings(
                ["classes"], "on a specialist, whose crops are sampled around its class"
            )
        if self.tiles:
            self.resample.reject_unused_settings(["rare_share", "classes"], "together with 'tiles'")
            if not self.tiles.classes and not self.specialty:
                raise ValueError("'tiles' needs the key 'classes': those that make a tile positive")
        if self.tokens.cnn == "none":
            self.reject_unused_settings(["encoder_rate"], "without a CNN")
        if self.is_custom:
            self.reject_unused_settings(["start"], "on your own network, which no student has")
        if self.tokens.stored:
            self.resample.reject_unused_settings(["paste", "tilt", "flood"], "with 'stored' tokens")
            if self.zoom not in (1, 2) or self.devices > 1:
                raise ValueError(
                    f"'stored' tokens need a zoom of 1 or 2 and one device, not zoom={self.zoom} and "
                    f"devices={self.devices}; change those, or remove 'stored'"
                )
            if self.crop % (crop_multiple := lcm(32, self.tokens.side)):
                raise ValueError(f"'stored' tokens need a crop that is a multiple of {crop_multiple}, not {self.crop}")
        if self.batch % self.devices:
            raise ValueError(f"a batch of {self.batch} cannot be shared by {self.devices} devices; give a multiple")
        if any(start == end for start, end in pairwise([0, *self.compute_stage_ends()])):
            raise ValueError(f"{self.steps} steps leave a stage of the curriculum empty; increase 'steps'")
        return self

    @property
    def specialty_name(self) -> str | None:
        """A specialist's class names, joined. The predictions of specialists with the same name are pooled."""
        return " + ".join(sorted(self.specialty)) if self.specialty else None

    @property
    def import_paths(self) -> list[str]:
        """The import paths of the user-defined network and losses."""
        return [name for name in (self.family, *self.loss) if is_import_path(name)]

    def apply_resample_defaults(self, defaults: ResampleSettings) -> Self:
        """Return a copy in which `defaults` supplies the `resample` keys that this member does not set."""
        overrides = self.resample.model_dump(exclude_unset=True)
        if self.specialty or self.tiles:
            overrides["classes"] = None
        if self.tokens.stored:
            overrides |= {"paste": 0, "tilt": 0, "flood": 0}
        if self.specialty:
            overrides["flood"] = 0
        if self.tiles:
            overrides["rare_share"] = self.resample.rare_share
        return self.model_copy(update={"resample": defaults.model_copy(update=overrides)})

    def get_class_names(self, scheme: Scheme) -> list[str]:
        """Return the names of the member's target classes: those of `scheme`, or background and the specialty."""
        return ["background", " or ".join(self.specialty)] if self.specialty else scheme.names

    def count_outputs(self, scheme: Scheme) -> int:
        """Return the number of logits per pixel for `scheme`."""
        return 1 if self.specialty else len(scheme.classes)

    def compute_stage_ends(self) -> list[int]:
        """Return the step at which each curriculum stage ends. Without a curriculum there is one stage."""
        lengths = [stage.length for stage in self.tiles.curriculum] if self.tiles else []
        return [round(self.steps * end / sum(lengths)) for end in accumulate(lengths)] or [self.steps]

    def compute_epoch_ends(self) -> list[int]:
        """Return the step at which each epoch ends."""
        epoch_count = min(self.epochs, self.steps)
        return [self.steps * epoch // epoch_count for epoch in range(1, epoch_count + 1)]


class StudentSettings(MemberSettings):
    """The network that is distilled from the ensemble. It starts from the best member of its architecture, if any."""

    family: str = "fpn"
    """`vit`, or one of segmentation_models_pytorch's architectures on a convolutional encoder."""
    truth_share: float = Field(default=0.5, ge=0, le=1)
    """The fraction of a labelled image's pixels whose target is the ground truth. The rest use the ensemble's
    prediction.
    """
    megapixels: float = Field(default=100, ge=0)
    """The maximum megapixels of the training set, at the working resolution, that the ensemble labels. Images without a
    mask come first.
    """

    int8: bool = False
    """Whether a `vit` stores its transformer in 8-bit integers, which halves its size and its inference time. A frozen
    backbone always does.
    """

    @field_validator("family")
    @classmethod
    def _validate_student_family(cls, family: str) -> str:
        if family not in _STUDENT_FAMILIES:
            raise ValueError(f"the family '{family}' cannot be a student. Give one of {', '.join(_STUDENT_FAMILIES)}")
        return family

    @model_validator(mode="after")
    def _validate_student_keys(self) -> Self:
        self.reject_unused_settings(["specialty", "start"], "on the student")
        if self.tokens.cnn == "none":
            raise ValueError("a student needs a CNN, whose features are its embedding; choose mobilenet or plain")
        if self.family != "vit":
            self.reject_unused_settings(["int8"], f"on the family {self.family}")
        if self.tokens.context == "ginet":
            raise ValueError("a student cannot have GINet's unit; remove 'context'")
        return self

    def to_member_settings(self) -> MemberSettings:
        """Return these settings without the distillation keys."""
        return MemberSettings(**self.model_dump(exclude={"truth_share", "megapixels", "int8"}))
