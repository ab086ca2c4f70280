"""Partial labels: the mapping from each class of a source scheme to a set of classes of a target scheme."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.errors import InputError
from overflight.core.scheme import Scheme, SchemeClass

WaterType = Literal["flood", "permanent", "none"]
"""The water that a dataset may contain: floods, permanent water (lakes and rivers) only, or none."""
FLOOD_KERNEL_SIZE_PX = 33
"""The size, at the working resolution, of the square around a flood water pixel in which no building is dry."""


@dataclass(frozen=True)
class ClassMap:
    """The label set, in the `target` scheme, of each class of the `source` scheme."""

    source: Scheme
    target: Scheme
    allowed: Array
    """(source classes, target classes) bool: True where the target class is in the source class's label set."""
    water: WaterType = "flood"

    @classmethod
    def from_schemes(cls, source: Scheme, target: Scheme, water: WaterType = "flood") -> Self:
        """Match the classes of `source` to those of `target` by kind, and otherwise by name.

        An unmatched source class maps to all unmatched target classes. Target classes that `water` rules out are
        removed from each label set, unless it would become empty.

        Raises:
            InputError: The label set of a source class is empty.
        """
        matched = np.array(
            [
                [_is_class_match(source_class, target_class, source) for target_class in target.classes]
                for source_class in source.classes
            ]
        )
        unmatched = ~matched.any(axis=0)
        allowed = np.where(matched.any(axis=1, keepdims=True), matched, unmatched)
        is_possible = np.ones(len(target.classes), bool)
        if water != "flood":
            is_possible[target.flooded_indices] = False
        if water == "none":
            is_possible[target.get_kind_indices("water")] = False
        for scheme_class, label_set in zip(source.classes, allowed, strict=True):
            if (label_set & is_possible).any():
                label_set &= is_possible
            elif not label_set.any():
                raise InputError(
                    f"the class '{scheme_class.name}' matches none of {', '.join(target.names)}. "
                    "Give it the name or the kind "
                    "of one of them, or list its values under 'ignore'."
                )
        return cls(source, target, allowed, water)

    @property
    def flood_class_indices(self) -> list[int]:
        """The indices of the source classes within `FLOOD_KERNEL_SIZE_PX` of which no building is dry."""
        return (
            self.source.get_kind_indices("water")
            if self.water == "flood" and self.target.has_flooded_class("building")
            else []
        )

    def convert_to_source(self, predicted_mask: Mask) -> Mask:
        """Convert `predicted_mask` from target to source indices. A class in no label set becomes `IGNORE`, a miss."""
        lookup_table = np.full(256, IGNORE, np.uint8)
        lookup_table[: len(self.target.classes)] = np.where(
            self.allowed.any(axis=0), self.allowed.argmax(axis=0), IGNORE
        )
        return lookup_table[predicted_mask]

    def merge_equivalent_classes(self, true_mask: Mask) -> Mask:
        """Merge the classes of `true_mask` that have the same label set, since no prediction distinguishes them."""
        lookup_table = np.arange(256, dtype=np.uint8)
        lookup_table[: len(self.allowed)] = (self.allowed[:, None] == self.allowed).all(axis=2).argmax(axis=1)
        return lookup_table[true_mask]


def _is_class_match(source_class: SchemeClass, target_class: SchemeClass, source: Scheme) -> bool:
    if source_class.kind == "other":
        return bool(_get_class_aliases(source_class) & _get_class_aliases(target_class))
    if source_class.kind == "water" and target_class.kind == "road" and target_class.flooded:
        # A flooded road looks like water, and a water mask draws it as water.
        return not source.has_flooded_class("road")
    return source_class.kind == target_class.kind and (
        source_class.flooded == target_class.flooded
        or not source.has_flooded_class(source_class.kind)
        or source_class.kind == "water"
    )


def _get_class_aliases(scheme_class: SchemeClass) -> set[str]:
    return {name.casefold() for name in (scheme_class.name, *scheme_class.words)}


def build_class_lookup_table(source: Scheme, target: Scheme) -> Array:
    """Return the (256,) uint8 table that maps a model's `source` indices to those of the scoring scheme `target`.

    Classes are matched by name, and otherwise by kind. A flooded road maps to water if `target` has no roads. If
    `target` has exactly one class of kind `other`, unmatched classes map to that background class. Otherwise they map
    to `IGNORE`, which scores as a miss.
    """
    lookup_table = np.full(256, IGNORE, np.uint8)
    background = target.get_kind_indices("other") if len(target.get_kind_indices("other")) == 1 else []
    for index, scheme_class in enumerate(source.classes):
        name_matches = [
            target_index
            for target_index in target.indices_by_name
            if _get_class_aliases(scheme_class) & _get_class_aliases(target.classes[target_index])
        ]
        kind_matches = [] if scheme_class.kind == "other" else target.get_kind_indices(scheme_class.kind)
        kind_matches = kind_matches or (
            target.get_kind_indices("water") if scheme_class.flooded and scheme_class.kind == "road" else []
        )
        candidates = sorted(
            name_matches or kind_matches or background,
            key=lambda candidate: (
                target.names[candidate] != scheme_class.name,
                target.classes[candidate].flooded != scheme_class.flooded,
                target.names[candidate],
            ),
        )
        lookup_table[index] = next(iter(candidates), IGNORE)
    return lookup_table
