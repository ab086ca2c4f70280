"""Type aliases for the arrays that are passed between modules."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

ImageArray: TypeAlias = NDArray[Any]
"""Image pixels, usually RGB: (height, width, bands) uint8."""

Mask: TypeAlias = NDArray[Any]
"""Class indices of a scheme, or `IGNORE`: (height, width) uint8."""

Array: TypeAlias = NDArray[Any]
"""Any other array. The function that takes or returns it documents its shape and dtype."""

IGNORE = 255
"""The ignore index: the mask value of pixels that are excluded from training and scoring."""
