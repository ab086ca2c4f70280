"""Synthetic flood and land-cover scenes with rare, thin, winding roads, in FloodNet's and BDCI's layouts."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from overflight.core.arrays import IGNORE, Array, ImageArray, Mask
from overflight.core.files import write_json
from overflight.core.scheme import Scheme, load_scheme
from overflight.ops.components import label_connected_components
from overflight.ops.masks import create_class_mask

_CLASS_COLOURS = {
    "background": (128, 112, 96),
    "building": (178, 96, 78),
    "building flooded": (150, 84, 120),
    "building non-flooded": (190, 104, 82),
    "farmland": (172, 160, 96),
    "forest": (36, 76, 44),
    "grass": (104, 150, 76),
    "other": (136, 116, 104),
    "pool": (70, 200, 226),
    "road": (190, 190, 194),
    "road flooded": (140, 128, 92),
    "road non-flooded": (184, 184, 190),
    "tree": (36, 76, 44),
    "vehicle": (240, 226, 60),
    "water": (58, 88, 118),
}


class Scene:
    """A mask of `shape` under construction, initially filled with `background_class`."""

    def __init__(self, scheme: Scheme, shape: tuple[int, int], background_class: str, rng: Generator) -> None:
        self.scheme = scheme
        self.rng = rng
        self.mask: Mask = np.full(shape, scheme.names.index(background_class), np.uint8)

    def paint_class(self, region: Array, class_name: str) -> None:
        self.mask[region] = self.scheme.names.index(class_name)

    def generate_blobs(self, fraction: float) -> Array:
        """Return smooth blobs that cover `fraction` of the scene, (height, width) bool."""
        noise = cv2.resize(self.rng.random((4, 5)), self.mask.shape[::-1], interpolation=cv2.INTER_CUBIC)
        return noise < np.quantile(noise, fraction)  # type: ignore[no-any-return]

    def generate_winding_line(self, width: int) -> Array:
        """Return a line of `width` pixels between two opposite edges, as a bool mask."""
        along = np.linspace(0, 1, 60)
        across = self.rng.uniform(0.3, 0.7) + 0.14 * np.sin(self.rng.uniform(4, 9) * along + self.rng.uniform(0, 6))
        points = self.rng.permutation([along, across]).T * self.mask.shape[::-1]
        canvas = np.zeros_like(self.mask)
        cv2.polylines(canvas, [points.round().astype(np.int32)], False, (1,), width - 1)
        return canvas > 0

    def generate_boxes(self, count: int, size_range: tuple[int, int], occupied_mask: Array) -> list[Array]:
        """Return bool masks of up to `count` rectangles outside `occupied_mask`, and add them to it in place.

        `size_range` is the half-open range of their heights and widths, in pixels.
        """
        boxes: list[Array] = []
        for _ in range(20 * count):
            height, width = self.rng.integers(*size_range, 2)
            top, left = self.rng.integers(2, np.array(self.mask.shape) - (height + 2, width + 2))
            if len(boxes) < count and not occupied_mask[top - 2 : top + height + 2, left - 2 : left + width + 2].any():
                boxes.append(np.zeros_like(occupied_mask))
                boxes[-1][top : top + height, left : left + width] = True
                occupied_mask |= boxes[-1]
        return boxes

    def render_image(self) -> ImageArray:
        """Render the mask as an RGB image. Small tree crowns occlude all classes, so predicted roads need repair."""
        colours = np.array([_CLASS_COLOURS[name] for name in self.scheme.names], float)
        image = (colours + self.rng.normal(0, 5, colours.shape))[self.mask]
        for x, y in self.rng.integers(0, self.mask.shape[::-1], (10, 2)).tolist():
            cv2.circle(image, (x, y), 3, _CLASS_COLOURS["tree"], -1)
        image = cv2.GaussianBlur(image, (3, 3), 0.6) * self.rng.uniform(0.9, 1.1)
        return (image + self.rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8)  # type: ignore[no-any-return]


def generate_flood_scene(scheme: Scheme, rng: Generator, *, flooded: bool) -> tuple[ImageArray, Mask]:
    """Return the image and mask of a street, `flooded` or dry. `scheme` must have FloodNet's classes."""
    scene = Scene(scheme, (96, 128), "grass", rng)
    scene.paint_class(scene.generate_blobs(0.04), "background")
    scene.paint_class(scene.generate_blobs(0.2), "tree")
    water = scene.generate_blobs(0.55 if flooded else 0.05)
    road = scene.generate_winding_line(5)
    scene.paint_class(water, "water")
    scene.paint_class(road, "road non-flooded")
    if flooded:
        scene.paint_class(road & water, "road flooded")
    occupied_mask = road.copy() if flooded else road | water
    for house in scene.generate_boxes(int(rng.integers(1, 6)), (12, 20), occupied_mask):
        scene.paint_class(house, "building flooded" if (house & water).any() else "building non-flooded")
    for name, size_range in (("pool", (7, 11)), ("vehicle", (5, 8))):
        for box in scene.generate_boxes(int(rng.integers(0, 3)), size_range, occupied_mask):
            scene.paint_class(box, name)
    return scene.render_image(), scene.mask


def generate_land_scene(scheme: Scheme, rng: Generator) -> tuple[ImageArray, Mask]:
    """Return the image and mask of a tile in BDCI's `scheme`. 40% have a road, and 15% an unlabelled strip."""
    scene = Scene(scheme, (96, 96), "farmland", rng)
    for name, probability, fraction in (
        ("forest", 0.8, 0.25),
        ("other", 0.5, 0.12),
        ("grass", 0.3, 0.1),
        ("water", 0.4, 0.2),
    ):
        if rng.random() < probability:
            scene.paint_class(scene.generate_blobs(fraction), name)
    for name, probability, width in (("water", 0.3, 6), ("road", 0.4, 4)):
        if rng.random() < probability:
            scene.paint_class(scene.generate_winding_line(width), name)
    for house in scene.generate_boxes(
        int(rng.integers(0, 3)), (8, 15), np.isin(scene.mask, scheme.resolve_class_names("road", "water"))
    ):
        scene.paint_class(house, "building")
    image = scene.render_image()
    if rng.random() < 0.15:
        image[:, :8], scene.mask[:, :8] = 0, IGNORE
    return image, scene.mask


def _save_image(path: Path, pixels: Array) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=92)


def write_floodnet(root: Path, split_sizes: tuple[int, int, int] = (48, 12, 12)) -> None:
    """Write FloodNet Supervised v1.0's layout and the challenge's questions to `root`.

    `split_sizes` are the numbers of train, val and test images.
    """
    scheme = load_scheme("floodnet")
    rng = np.random.default_rng(0)
    splits = [split for split, size in zip(("train", "val", "test"), split_sizes, strict=True) for _ in range(size)]
    questions = []
    for index, split in enumerate(splits, start=1000):
        flooded = index % 3 == 0
        image, mask = generate_flood_scene(scheme, rng, flooded=flooded)
        _save_image(root / split / f"{split}-org-img" / f"{index}.jpg", image)
        _save_image(root / split / f"{split}-label-img" / f"{index}_lab.png", mask)
        questions += [
            {"Image_ID": f"{index}.JPG", "Question": text, "Ground_Truth": answer, "Question_Type": question_type}
            for question_type, text, answer in _generate_questions(mask, scheme, flooded=flooded)
            if answer  # FloodNet never asks for a count of 0.
        ]
    write_json(root / "Questions" / "Training Question.json", dict(enumerate(questions)))


def _generate_questions(mask: Mask, scheme: Scheme, *, flooded: bool) -> list[tuple[str, str, Any]]:
    def count_instances(name: str) -> int:
        return label_connected_components(create_class_mask(mask, scheme.resolve_class_names(name)))[0]

    states = {"flooded": "road flooded", "non flooded": "road non-flooded"}
    road_condition = ",".join(state for state, name in states.items() if count_instances(name))
    condition = "flooded" if flooded else "non flooded"
    return [
        ("Condition_Recognition", "What is the overall condition of the given image?", condition),
        ("Condition_Recognition", "What is the condition of the road in this image?", road_condition),
        ("Yes_No", "Is the entire road non flooded?", "Yes" if road_condition == "non flooded" else "No"),
        ("Simple_Counting", "How many buildings are in this image?", count_instances("building")),
        ("Complex_Counting", "How many buildings are flooded in this image?", count_instances("building flooded")),
        ("Complex_Counting", "How many buildings are non flooded?", count_instances("building non-flooded")),
    ]


def write_bdci(root: Path, image_count: int = 80) -> None:
    """Write `image_count` tiles to `root` in the BDCI contest's layout, which has no split."""
    scheme = load_scheme("bdci")
    rng = np.random.default_rng(1)
    for index in range(image_count):
        image, mask = generate_land_scene(scheme, rng)
        _save_image(root / "img_train" / f"T{index:06}.jpg", image)
        _save_image(root / "lab_train" / f"T{index:06}.png", mask)
