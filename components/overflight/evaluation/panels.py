"""The image panels of the HTML reports."""

from collections.abc import Mapping

from overflight.core.arrays import ImageArray, Mask
from overflight.core.scheme import Scheme
from overflight.data.image_decoding import encode_data_url
from overflight.ops.draw import create_preview, draw_overlay


def render_mask_panels(image: ImageArray, masks: Mapping[str, Mask], scheme: Scheme) -> dict[str, str]:
    """Return data URLs by caption: a preview of `image`, and an overlay for each of `masks` in `scheme`'s colours."""
    thumbnail = create_preview(image)
    panels = {"photo": thumbnail} | {
        caption: draw_overlay(thumbnail, mask, scheme.palette) for caption, mask in masks.items()
    }
    return {caption: encode_data_url(panel) for caption, panel in panels.items()}
