"""The building outlines of one site: the user's buildings, and the predicted ones that they omit."""

import numpy as np

from overflight.core.arrays import Array
from overflight.core.scheme import Scheme
from overflight.situation.footprints import merge_buildings
from overflight.situation.site_frame import SiteFrame
from overflight.situation.tables import NO_SOURCE, Table
from overflight.situation.user_layers import UserLayer


def locate_buildings(frame: SiteFrame, scheme: Scheme, layer: UserLayer | None, predicted_outlines: Array) -> Table:
    """Merge `predicted_outlines` with the buildings of `layer`. Return them in pixels, with the column `source`."""
    row_indices, shapes = frame.select_features(layer.tree) if layer else (np.zeros(0, int), np.zeros(0, object))
    if len(row_indices):
        shapes, predicted_outlines = merge_buildings(shapes, predicted_outlines, frame.prediction, scheme)
    return Table.from_columns(
        np.append(shapes, predicted_outlines),
        source=np.append(row_indices, np.full(len(predicted_outlines), NO_SOURCE)),
    )
