"""Drawing the orthophoto of a small flooded town, closely enough to a real one for the packaged model."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from numpy.random import Generator

from overflight.core.arrays import Array, ImageArray, Mask
from overflight.core.scheme import load_scheme

PIXEL_M = 0.1
SIZE_M = 190, 170
"""The town's width and height. Coordinates are in metres from the top left corner."""
STREETS = {"Main Street": [(-10, 42), (200, 42)], "Mill Lane": [(110, 42), (110, 158)]}
_STREET_WIDTH_M = 7
_HOUSE_CENTRES = {
    "Main Street": [(x, 22) for x in range(20, 180, 25)] + [(x, 62) for x in (20, 45, 70)],
    "Mill Lane": [(x, y) for y in (84, 106, 150) for x in (90, 130)],
}
_ROOF_COLOURS = (112, 104, 98), (134, 120, 108), (92, 90, 92), (150, 146, 140), (128, 100, 84)
_SHADOW_OFFSET_M = np.array([0.9, 1.2])


@dataclass(frozen=True)
class Town:
    """An orthophoto, with the footprint of each house by its address."""

    pixels: ImageArray
    houses: dict[str, shapely.Geometry]
    mask: Mask
    """The true class of each pixel, in the scheme `floodnet`."""
    depth: Array
    """The shape of the flood, (height, width). It is positive under water, and near 1 at the deepest point."""


class _Canvas:
    def __init__(self, rng: Generator) -> None:
        self.rng = rng
        self.shape = round(SIZE_M[1] / PIXEL_M), round(SIZE_M[0] / PIXEL_M)
        self.pixels = np.zeros((*self.shape, 3), np.float32)

    def generate_noise(self, *sizes_m: float) -> Array:
        """Return smooth (height, width) noise with the feature sizes `sizes_m`, and a standard deviation near 1."""
        grids = (
            self.rng.standard_normal([round(extent_m / size_m) + 2 for extent_m in SIZE_M[::-1]], np.float32)
            for size_m in sizes_m
        )
        layers = [cv2.resize(grid, self.shape[::-1], interpolation=cv2.INTER_CUBIC) for grid in grids]
        return np.asarray(np.sum(layers, axis=0) / len(layers) ** 0.5)

    def rasterize_polygons(self, *polygons: shapely.Geometry) -> Array:
        """Return the mask of `polygons`, whose coordinates are in metres, (height, width) bool."""
        mask = np.zeros(self.shape, np.uint8)
        for polygon in polygons:
            cv2.fillPoly(mask, [np.rint(shapely.get_coordinates(polygon) / PIXEL_M).astype(np.int32)], (1,))
        return mask.view(bool)

    def paint_region(self, region: Array, colour: Array | tuple[int, int, int], brightness: Array) -> None:
        self.pixels[region] = brightness[region][:, None] * np.array(colour, np.float32)

    def draw_shadow(self, region: Array, offset_scale: float = 1) -> None:
        """Draw the shadow of `region`, displaced by `offset_scale` × `_SHADOW_OFFSET_M`. Call it before painting."""
        shift = np.column_stack([np.eye(2), offset_scale * _SHADOW_OFFSET_M / PIXEL_M])
        shadow = cv2.warpAffine(region.astype(np.float32), shift, self.shape[::-1])
        self.pixels *= 1 - 0.4 * cv2.blur(shadow, (5, 5))[..., None]


def draw_town(seed: int = 0, *, flooded: bool = True) -> Town:
    """Draw two streets, realistic enough for the packaged model. If `flooded`, water cuts off the end of the lane."""
    canvas = _Canvas(np.random.default_rng(seed))
    full_mask = np.ones(canvas.shape, bool)
    canvas.paint_region(full_mask, (98, 122, 66), 1 + 0.09 * canvas.generate_noise(0.15, 0.3, 1, 4, 14))
    canvas.pixels += canvas.generate_noise(2, 6, 15).clip(0)[..., None] * (22, 10, 12)
    streets = [shapely.LineString(points).buffer(_STREET_WIDTH_M / 2) for points in STREETS.values()]
    houses = {
        f"{house_number} {street}": shapely.box(
            *(centre - (half := canvas.rng.uniform((6.5, 5), (8.5, 6.5)))), *(centre + half)
        )
        for street, centres in _HOUSE_CENTRES.items()
        for house_number, centre in enumerate(np.array(centres), 1)
    }
    driveways = [
        shapely.shortest_line(house.centroid, shapely.union_all(streets)).buffer(1.8, cap_style="square")
        for house in houses.values()
    ]
    paving = 1 + 0.03 * canvas.generate_noise(0.15, 1, 5)
    canvas.paint_region(canvas.rasterize_polygons(*driveways, *shapely.buffer(streets, 0.4)), (196, 190, 178), paving)
    canvas.paint_region(canvas.rasterize_polygons(*streets), (158, 156, 150), paving)

    rows, columns = np.indices(canvas.shape, np.float32) * PIXEL_M
    depth = 1 - np.hypot((columns - 125) / 85, (rows - 100) / 29) + 0.05 * canvas.generate_noise(2, 6, 20, 30)
    if not flooded:
        depth[:] = -1
    water_colour = (1 + 0.012 * canvas.generate_noise(6, 25))[..., None] * np.array([140, 124, 94], np.float32)
    canvas.pixels += (water_colour - canvas.pixels) * (12 * depth).clip(0, 0.97)[..., None]

    _draw_roofs(canvas, list(houses.values()))
    trees = _draw_trees(canvas, shapely.union_all([*streets, *houses.values(), *driveways]))
    water = 12 * depth > 0.5
    paved = canvas.rasterize_polygons(*driveways) | canvas.rasterize_polygons(*streets)
    roofs = [canvas.rasterize_polygons(house) for house in houses.values()]
    regions = [("water", water), ("road non-flooded", paved & ~water), ("tree", trees)]
    regions += [("building flooded" if water[roof].any() else "building non-flooded", roof) for roof in roofs]
    class_names = load_scheme("floodnet").names
    mask = np.full(canvas.shape, class_names.index("grass"), np.uint8)
    for class_name, region in regions:
        mask[region] = class_names.index(class_name)
    return Town(cv2.GaussianBlur(canvas.pixels, (0, 0), 0.6).clip(0, 255).astype(np.uint8), houses, mask, depth)


def _draw_roofs(canvas: _Canvas, houses: list[shapely.Geometry]) -> None:
    """Draw a hipped roof on each of `houses`. The four faces differ in brightness."""
    canvas.draw_shadow(canvas.rasterize_polygons(*houses))
    texture = 1 + 0.04 * canvas.generate_noise(0.2, 0.5)
    for house in houses:
        left, top, right, bottom = house.bounds
        inset = (bottom - top) / 2
        west, east = (left + inset, top + inset), (right - inset, top + inset)
        faces = {
            1.2: [(left, top), (right, top), east, west],
            0.8: [(left, bottom), (right, bottom), east, west],
            1.1: [(left, top), west, (left, bottom)],
            0.9: [(right, top), east, (right, bottom)],
        }
        colour = np.array(_ROOF_COLOURS[canvas.rng.integers(len(_ROOF_COLOURS))])
        for brightness, corners in faces.items():
            canvas.paint_region(canvas.rasterize_polygons(shapely.Polygon(corners)), brightness * colour, texture)


def _draw_trees(canvas: _Canvas, occupied_area: shapely.Geometry) -> Array:
    """Draw trees outside `occupied_area`, and return their crowns, (height, width) bool."""
    centres = shapely.points(canvas.rng.uniform(0, SIZE_M, (90, 2)))
    trees = shapely.buffer(centres, canvas.rng.uniform(3, 6, len(centres)))
    crowns = cv2.blur(
        canvas.rasterize_polygons(*trees[shapely.distance(trees, occupied_area) > 2]).astype(np.float32), (25, 25)
    )
    texture = canvas.generate_noise(0.25, 0.5, 1.2)
    region = crowns + 0.12 * texture.clip(-3, 3) > 0.5
    canvas.draw_shadow(region, 1.5)
    canvas.paint_region(region, (58, 86, 46), 1 + 0.28 * texture)
    return np.asarray(region)
