"""The colours of overlays, maps and GIS styles: blue for water, red and orange for hazards, muted for the rest.

States also differ in lightness, so that they are distinguishable with colour blindness and in greyscale.
"""

from overflight.core.arrays import Array
from overflight.core.scheme import Scheme

STATE_COLOURS = {"flooded": "#D7191C", "unsure": "#FFD21F", "dry": "#F4F4F0", "not seen": "#3A3A42"}
CUT_OFF_COLOUR, SAFE_PLACE_COLOUR = "#FF8C2B", "#0B7A3E"
WATER_COLOURS = {"flood": "#1E78E6", "unsure": "#8CC4FA", "permanent": "#1B3A6B"}
_COLOURS_BY_ROLE = {
    "water": (WATER_COLOURS["flood"], WATER_COLOURS["unsure"]),
    "flooded building": (STATE_COLOURS["flooded"],),
    "flooded": (CUT_OFF_COLOUR,),
    "building": (STATE_COLOURS["dry"],),
    "road": ("#8A8A90",),
    "canopy": ("#4A5F4A",),
    "counted": ("#7FD6D0", "#A06CC8"),
    "other": ("#6E5A48", "#AEC596"),
}
"""The classes of a role take its colours in the order of their names. Any further class keeps its own colour."""


def get_class_colours(scheme: Scheme) -> list[str]:
    """Return the overlay colour of each class of `scheme` as `#RRGGBB`. A land-cover scheme keeps its colours."""
    colours = [class_spec.colour for class_spec in scheme.classes]
    unused_colours = {role: iter(role_colours) for role, role_colours in _COLOURS_BY_ROLE.items()}
    for index in sorted(range(len(colours)), key=scheme.names.__getitem__) if scheme.flooded_indices else ():
        class_spec = scheme.classes[index]
        if class_spec.kind == "water":
            role = "water"
        elif class_spec.flooded:
            role = "flooded building" if class_spec.kind == "building" else "flooded"
        else:
            role = "canopy" if index in scheme.canopy_indices else "counted" if class_spec.counted else class_spec.kind
        colours[index] = next(unused_colours[role], class_spec.colour)
    return colours


def build_overlay_palette(scheme: Scheme) -> Array:
    """Return the colours of `get_class_colours` for `scheme`, in the format of `Scheme.palette`."""
    palette = scheme.palette
    palette[: len(scheme.classes)] = [list(bytes.fromhex(colour[1:])) for colour in get_class_colours(scheme)]
    return palette
