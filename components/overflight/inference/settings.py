"""Settings for fusion and test-time augmentation (TTA). An augmentation is called a view in `params.yaml`."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, field_validator

from overflight.core.arrays import Array
from overflight.core.scheme import Scheme
from overflight.core.settings import Settings, TunableSettings, ensure_list

Weight = Annotated[float, Field(ge=0, le=1000)]

DEFAULT_SPECIALIST_THRESHOLD = 0.5
REST = "rest"


class FuseSettings(TunableSettings):
    """How members vote."""

    voting: Literal["hard", "soft"] = "hard"
    """With `hard`, each view votes for its most probable class, and the higher probability breaks ties. With `soft`,
    probabilities are summed.
    """
    weights: dict[str, Weight | dict[str, Weight]] = Field(default_factory=dict)
    """Each member's weight, or its weights by class with `rest` for the other classes. The default is 1, and 0 excludes
    a member from the bundle.
    """
    thresholds: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=dict)
    """For each specialist class, the minimum fraction of the pooled votes at which it overrides the result. A union of
    classes is named `a + b`, in alphabetical order.
    """
    dynamic_priority: bool = False
    """Whether a road or water specialist is prevented from overwriting a whole component of the other kind."""

    def get_class_weights(self, member_name: str, scheme: Scheme) -> Array:
        """Return the weight of `member_name` for each class of `scheme`, (classes,) float32."""
        configured = self.weights.get(member_name, 1)
        if not isinstance(configured, dict):
            return np.full(len(scheme.classes), configured, np.float32)
        named = {name: weight for name, weight in configured.items() if name != REST or name in scheme.names}
        weights = np.full(len(scheme.classes), 1 if REST in named else configured.get(REST, 1), np.float32)
        # Apply kinds before classes, so that a class's weight overrides that of its kind.
        for name in sorted(named, key=scheme.names.__contains__):
            weights[scheme.resolve_class_names(name)] = named[name]
        return weights


View = Literal["identity", "hflip", "vflip", "rot180", "rot90", "rot270"]
Scales = Annotated[
    tuple[Annotated[float, Field(ge=0.25, le=4)], ...], BeforeValidator(ensure_list), Field(min_length=1, max_length=32)
]


class TTASettings(Settings):
    """A member predicts, and votes, once for each view at each scale."""

    views: Annotated[tuple[View, ...], BeforeValidator(ensure_list)] = Field(
        default=("identity", "hflip", "vflip", "rot180"), min_length=1
    )
    """The flips and rotations that each member predicts."""
    scales: Scales = (1,)
    """Each view is predicted at each of these scales."""

    @field_validator("views", "scales")
    @classmethod
    def _reject_duplicates(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(set(values)) < len(values):
            raise ValueError(f"{list(values)} contains duplicates. List each value once")
        return values

    @property
    def passes(self) -> int:
        return len(self.views) * len(self.scales)


class PredictSettings(TTASettings):
    """The views of a dataset's members."""

    members: dict[str, TTASettings] = Field(default_factory=dict)
    """Overrides of `views` or `scales` for individual members, by name."""

    def get_member_settings(self, member_name: str) -> TTASettings:
        """Return the TTA settings of `member_name`, with its overrides applied."""
        overrides = self.members[member_name].model_dump(exclude_unset=True) if member_name in self.members else {}
        return TTASettings(**{"views": self.views, "scales": self.scales} | overrides)
