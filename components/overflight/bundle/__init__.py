"""The model bundle: a directory with everything that inference needs. It runs without PyTorch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from overflight.bundle.bundle import Bundle

__all__ = ["Bundle"]


def __getattr__(name: str) -> Any:
    """Import `Bundle` on first use, so that reading a bundle's layout does not load ONNX Runtime."""
    if name != "Bundle":
        raise AttributeError(f"module 'overflight.bundle' has no attribute '{name}'")
    from overflight.bundle.bundle import Bundle

    return Bundle
