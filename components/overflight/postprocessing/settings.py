"""Settings for repair."""

from typing import Literal

from pydantic import Field, field_validator

from overflight.core.scheme import Kind
from overflight.core.settings import TunableSettings


class KindRepair(TunableSettings):
    """The steps for road or for water, in execution order. Sizes are pixels of the mask, and 0 disables a step."""

    closing: int = Field(default=0, ge=0, le=255)
    """The size of the square kernel for morphological closing, which fills cracks and holes."""
    median: int = Field(default=0, ge=0, le=255)
    """The kernel size of the median filter, which smooths edges. It erases lines up to half as wide."""
    bridge: float = Field(default=0, ge=0, le=16)
    """The longest gap that is bridged, in widths of the road or stream that ends at it."""
    min_chance: float = Field(default=0.1, ge=0, le=1)
    """The minimum mean probability along a bridge's path, if the model provides probabilities."""
    min_area: int = Field(default=0, ge=0)
    """An isolated component with fewer pixels than this is removed."""
    keep_length: int = Field(default=0, ge=0)
    """A component at least this long is kept, however small its area."""
    skeleton: int = Field(default=0, ge=0, le=127)
    """Centre lines are redrawn 5 pixels wide, after closing with a square kernel of this size."""

    @field_validator("closing", "median", "skeleton")
    @classmethod
    def _require_odd_size(cls, size_px: int) -> int:
        if size_px and size_px % 2 == 0:
            raise ValueError(f"{size_px} is not allowed. Give an odd number, or 0 for none")
        return size_px


class RepairSettings(TunableSettings):
    """The repair steps. By default, masks are not changed."""

    road: KindRepair = KindRepair()
    """The steps for roads, flooded and dry together."""
    water: KindRepair = KindRepair()
    """The steps for water, which is repaired first."""
    refill: Literal["majority", "left"] = "majority"
    """The class that replaces a removed component: the most frequent one around it, or the one to its left."""
    dynamic_priority: bool = False
    """Whether road, which otherwise has priority over water, is prevented from covering a whole component of water."""

    def get_steps(self, kind: Kind) -> KindRepair:
        """Return the steps for `kind`, which is `road` or `water`."""
        return self.road if kind == "road" else self.water


_CONTEST_STEPS = KindRepair(closing=5, median=5, min_area=26, skeleton=7)
CONTEST_REPAIR = RepairSettings(road=_CONTEST_STEPS, water=_CONTEST_STEPS, refill="left", dynamic_priority=True)
"""The BDCI winner's manually tuned kernel sizes."""

CONSERVATIVE_REPAIR = RepairSettings(
    road=KindRepair(bridge=2.5, min_area=16, keep_length=12),
    water=KindRepair(bridge=2.5, min_area=16, keep_length=12),
)
"""For masks of unknown origin and resolution: no step that could merge parallel roads."""
