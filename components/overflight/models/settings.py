"""Settings for segmentation networks, flood classifiers and VQA models. This module does not import PyTorch."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from overflight.core.settings import Settings, ensure_list, normalise_text
from overflight.core.user_code import is_import_path, validate_name_or_import_path
from overflight.models.registry import load_families


class EncoderSettings(Settings):
    """An image encoder for a whole photo."""

    encoder: str = Field(default="resnet50.a1_in1k", pattern=r"^[\w.-]+$")
    """The name of a timm model."""
    pretrained: bool = True
    """Whether the encoder is initialised with its pretrained weights."""
    side: int = Field(default=224, ge=64, le=1024)
    """The photo is resized to a square of this size in pixels, which hides the camera's aspect ratio from the model."""


class ClassifierSettings(EncoderSettings):
    """A flood classifier. Its last layer is fitted first, and then the whole network is fine-tuned."""

    steps: int = Field(default=0, ge=0)
    """The number of fine-tuning steps. With 0, only the last layer is fitted."""
    batch: int = Field(default=16, ge=2)
    """The batch size in photos. Half of each batch is flooded."""
    learning_rate: float = Field(default=1e-4, gt=0, le=1)
    """The learning rate for fine-tuning."""

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if not self.steps:
            self.reject_unused_settings(["batch", "learning_rate"], "without 'steps'")
        return self


class VQASettings(Settings):
    """A visual question answering (VQA) model: one entry of `answerers`."""

    family: Literal["concatenation", "product", "san", "mfb"]
    """How the LSTM encoding of the question is fused with the image features."""
    width: int = Field(default=1024, ge=32, le=4096, multiple_of=32)
    """The hidden size of the LSTM. All other widths scale in proportion, and 1024 gives the published sizes."""
    epochs: int = Field(default=20, ge=1)
    """The number of passes over the questions. The epoch with the best accuracy on the validation set is kept."""
    batch: int = Field(default=32, ge=1)
    """The batch size in questions."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """The optimiser's learning rate."""


class CostLimits(Settings):
    """The cost limits within which a classifier, or a VQA model with its encoder, is included in the bundle."""

    megabytes: float = Field(default=6, ge=0)
    """The maximum size of the model's files."""
    gflops: float = Field(default=1, ge=0)
    """The maximum computation for one photo."""


Attention = Literal["none", "se", "cbam", "scse"]

LIGHT_ENCODER = "mobilenetv3_large_100.ra_in1k"
DEFAULT_ENCODERS = frozenset(filter(None, (family.defaults.get("encoder") for family in load_families().values())))
_FAMILY_SPECIFIC_KEYS = ("encoder", "width", "attention", "graph", "tokens", "outputs")


class GraphSettings(Settings):
    """GINet's graph interaction unit."""

    unit: Literal["none", "visual", "interaction"] = "interaction"
    """`interaction` is the whole unit, `visual` has no semantic graph, and `none` is the paper's baseline."""
    nodes: int = Field(default=64, ge=2, le=1024)
    """The number of nodes in the visual graph."""
    sc_loss: float = Field(default=0.2, ge=0)
    """The weight of the semantic context loss."""
    vectors: str = Field(default="text-encoder", min_length=1)
    """The source of the class embeddings: `text-encoder` for all-MiniLM-L6-v2, `random`, or the path of a GloVe text
    file."""

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if self.unit != "interaction":
            unused_keys = ["sc_loss", "vectors", *(["nodes"] if self.unit == "none" else [])]
            self.reject_unused_settings(unused_keys, f"with 'unit: {self.unit}'")
        return self

    @property
    def glove_file(self) -> Path | None:
        return None if self.vectors in ("text-encoder", "random") else Path(self.vectors)


class TokenSettings(Settings):
    """How the family `vit` uses its transformer."""

    side: int = Field(default=16, ge=8, le=64)
    """The size in pixels of the square that one token covers. Doubling it takes a quarter of the time, and loses
    detail.
    """
    depth: int | None = Field(default=None, ge=3)
    """The number of transformer blocks to keep. By default, all."""
    cnn: Literal["mobilenet", "mobilenet-short", "plain", "none"] = "mobilenet"
    """The CNN in parallel with the transformer. `mobilenet-short` ends at stride 16 and keeps its first stages frozen,
    so it trains faster and is a quarter of the size. `plain` is randomly initialised, and has no global pooling.
    With `none`, a two-layer perceptron classifies each token independently, which is coarse but generalises best.
    """
    context: Literal["none", "ocr", "ginet"] = "none"
    """A context module in the decoder: OCRNet's object context, or GINet's graph interaction unit."""
    frozen: int = Field(default=6, ge=0)
    """The number of initial blocks whose pretrained weights are frozen."""
    rate: float = Field(default=0.05, gt=0, le=1)
    """The learning rate of the other blocks, relative to `learning_rate`."""
    stored: float = Field(default=0, ge=0)
    """A value above 0 freezes the whole transformer, whose tokens are then cached for all networks that share it. The
    value limits the megapixels of the training set that are used. An auxiliary dataset adds its `share` of that
    limit.
    """

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if self.stored:
            self.reject_unused_settings(["frozen", "rate"], "with 'stored' tokens")
        if self.cnn == "none":
            self.reject_unused_settings(["context"], "without a CNN")
        return self


class NetworkSettings(Settings):
    """A model family and its architecture. The family determines the defaults of `encoder` and `width`."""

    family: str
    """The architecture: `vit`, `ginet`, `hrnet`, `ocrnet`, `enet`, any of segmentation_models_pytorch's, such as
    `unet`, `fpn`, `segformer` or `upernet`, or the import path of your own network."""
    encoder: str | None = Field(default=None, pattern=r"^([\w.-]+|hf-hub:[\w./@-]+|local-dir:.+)$")
    """The name of a timm model, `hf-hub:` and the id of one on the Hugging Face Hub, or `local-dir:` and a directory
    with its `config.json` and `model.safetensors`. The default depends on the family.
    """
    pretrained: bool = True
    """Whether the encoder is initialised with its pretrained weights. It is an error if they cannot be downloaded."""
    width: int | None = Field(default=None, ge=32, le=1024, multiple_of=32)
    """The number of channels in the decoder. The default depends on the family."""
    zoom: float = Field(default=1, ge=0.5, le=4)
    """The network upsamples its input by this factor, and resizes its output back. With `tokens.stored`, only the CNN's
    input is upsampled.
    """
    attention: Attention = "none"
    """The attention module in each residual block of `hrnet` and `ocrnet`."""
    graph: GraphSettings = GraphSettings()
    """GINet's graph interaction unit."""
    tokens: TokenSettings = TokenSettings()
    """How a `vit` uses its transformer."""
    outputs: Annotated[tuple[Literal["flood_water", "building_border"], ...], BeforeValidator(ensure_list)] = ()
    """Binary outputs of a `vit` beside the classes. `flood_water` tells a flood from a lake, and `building_border`
    separates buildings that touch.
    """
    options: dict[str, Any] = Field(default={})
    """Keyword arguments for your own network."""

    @field_validator("family")
    @classmethod
    def _validate_family(cls, name: str) -> str:
        return validate_name_or_import_path(name, tuple(load_families()))

    @model_validator(mode="before")
    @classmethod
    def _apply_family_defaults(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        family = normalise_text(str(value.get("family", cls.model_fields["family"].default)))
        defaults = families[family.lower()].defaults if family.lower() in (families := load_families()) else {}
        return value | {key: default for key, default in defaults.items() if value.get(key) is None}

    @model_validator(mode="after")
    def _validate_family_keys(self) -> Self:
        reason = f"on the family {self.family}"
        self.reject_unused_settings(["pretrained"] if self.is_custom else ["options"], reason)
        self.reject_unused_settings([key for key in _FAMILY_SPECIFIC_KEYS if not self.accepts_key(key)], reason)
        if self.tokens.cnn == "none":
            self.reject_unused_settings(["outputs"], "without a CNN")
        if not self.pretrained:
            self.tokens.reject_unused_settings(["frozen", "rate"], "without pretrained weights")
        if family := load_families().get(self.family):
            if family.encoder_prefix not in (self.encoder or ""):
                raise ValueError(
                    f"{self.family} needs an encoder such as {family.defaults['encoder']}, not '{self.encoder}'"
                )
            if self.pretrained and not self.encoder:
                raise ValueError(f"{self.family} has no pretrained weights; remove 'pretrained'")
        return self

    def accepts_key(self, key: str) -> bool:
        """Return True if the family-specific setting `key` takes effect on this network."""
        if self.is_custom:
            return key == "encoder_rate"
        context_keys = {"none": None, "ocr": "auxiliary_loss", "ginet": "graph"}
        return key in (*load_families()[self.family].keys, context_keys[self.tokens.context])

    @classmethod
    def from_record(cls, settings: dict[str, Any]) -> Self:
        """Parse the `settings` of a `MemberRecord`, ignoring the training keys."""
        return cls(**{key: value for key, value in settings.items() if key in cls.model_fields})

    @property
    def architecture(self) -> dict[str, Any]:
        """The settings that must be equal for one network to be initialised with the weights of another."""
        network_keys = self.model_dump(include={"family", "encoder", "width", "zoom"}, exclude_none=True)
        token_keys = self.tokens.model_dump(include={"side", "depth", "cnn"}, exclude_none=True)
        token_keys |= self.tokens.model_dump(include={"context"}, exclude_defaults=True)
        network_keys |= {"outputs": list(self.outputs)} if self.outputs else {}
        return network_keys | {"tokens": token_keys} if self.family == "vit" else network_keys

    @property
    def is_custom(self) -> bool:
        """Whether `family` is the import path of a user-defined network."""
        return is_import_path(self.family)

    @property
    def has_graph(self) -> bool:
        return self.accepts_key("graph")

    @property
    def needs_class_embeddings(self) -> bool:
        """Whether the network has a semantic graph, and so needs class embeddings."""
        return self.has_graph and self.graph.unit == "interaction"
