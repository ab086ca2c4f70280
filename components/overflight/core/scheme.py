"""Class schemes: the name, colour, source values and kind of each class."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from overflight.core.arrays import IGNORE, Array
from overflight.core.errors import InputError
from overflight.core.settings import Settings, ensure_list, read_yaml, validate_model

Kind = Literal["building", "road", "water", "other"]
LINEAR_KINDS: tuple[Kind, ...] = ("road", "water")
"""The kinds whose connectivity is scored and repaired."""

_CANOPY_PATTERN = re.compile(r"\b(tree|forest|wood|woodland|canopy)s?\b", re.IGNORECASE)
_BUILT_IN_DIRECTORY = Path(__file__).with_name("schemes")


def _parse_colour(value: Any) -> str:
    if isinstance(value, list) and len(value) == 3:
        value = "".join(f"{int(channel):02X}" for channel in value)
    if not isinstance(value, str) or not re.fullmatch(r"#?[0-9A-Fa-f]{6}", value):
        raise ValueError(f'{value!r} is not a colour; write "#3C1098", with the quotes, or [60, 16, 152]')
    return "#" + value.removeprefix("#").upper()


def _parse_source_value(value: Any) -> int | str:
    # Mask values have at most five digits, so 000000 can only be a colour.
    return int(value) if re.fullmatch(r"\d{1,5}", str(value)) else _parse_colour(value)


Colour = Annotated[str, BeforeValidator(_parse_colour)]
SourceValues = Annotated[
    tuple[Annotated[int | str, BeforeValidator(_parse_source_value)], ...], BeforeValidator(ensure_list)
]


class SchemeClass(Settings):
    """One class. Its position in the scheme is its index in masks."""

    name: Annotated[str, Field(min_length=1), AfterValidator(lambda name: " ".join(name.split()))]
    colour: Colour
    values: SourceValues | None = None
    """The integers or colours that encode this class in source masks. By default its index."""
    kind: Kind = "other"
    flooded: bool = False
    """Whether this class is the flooded state of its kind."""
    scored: bool = True
    """Whether the class is included in mIoU."""
    counted: bool = False
    """Whether `map` and `ask` count its connected components as instances. Buildings are always counted."""
    words: Annotated[tuple[str, ...], BeforeValidator(ensure_list)] = ()
    """Synonyms by which a question may refer to the class, in the singular."""


class Scheme(Settings):
    """The classes of a dataset."""

    format: int = Field(default=1, ge=1, le=1)
    name: str = "custom"
    classes: tuple[SchemeClass, ...] = Field(min_length=2, max_length=IGNORE)
    ignore: SourceValues = ()
    """The integers or colours of unlabelled pixels in source masks, in addition to 255."""

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        source_values = [
            *self.ignore,
            *(value for index in range(len(self.classes)) for value in self._get_source_values(index)),
        ]
        for description, values in (("name", self.names), ("value or colour", source_values)):
            if duplicates := [entry for entry, count in Counter(values).items() if count > 1]:
                raise ValueError(f"the {description} {duplicates[0]!r} is given twice; each must be unique")
        if not any(entry.scored for entry in self.classes):
            raise ValueError("no class is scored; remove 'scored: false' from at least one")
        return self

    def _get_source_values(self, index: int) -> set[int | str]:
        scheme_class = self.classes[index]
        return {scheme_class.colour, *((index,) if scheme_class.values is None else scheme_class.values)}

    @property
    def names(self) -> list[str]:
        return [scheme_class.name for scheme_class in self.classes]

    @property
    def palette(self) -> Array:
        """RGB colours by class index, (256, 3) uint8. Unused indices are mid-grey."""
        palette = np.full((256, 3), 127, np.uint8)
        palette[: len(self.classes)] = [list(bytes.fromhex(scheme_class.colour[1:])) for scheme_class in self.classes]
        return palette

    @property
    def value_to_index(self) -> dict[int | str, int]:
        """The class index of each source value, which is an integer or a colour."""
        value_to_index: dict[int | str, int] = dict.fromkeys((IGNORE, *self.ignore), IGNORE)
        for index in range(len(self.classes)):
            value_to_index.update(dict.fromkeys(self._get_source_values(index), index))
        return value_to_index

    @property
    def flooded_indices(self) -> list[int]:
        return [index for index, scheme_class in enumerate(self.classes) if scheme_class.flooded]

    @property
    def indices_by_name(self) -> list[int]:
        """The class indices sorted by class name. Breaking ties in this order is independent of the numbering."""
        return sorted(range(len(self.classes)), key=self.names.__getitem__)

    @property
    def flood_and_water_indices(self) -> list[int]:
        """The indices of the flooded classes and of water. Empty if the scheme has no flooded class."""
        return self.flooded_indices + self.get_kind_indices("water") if self.flooded_indices else []

    @property
    def surface_water_indices(self) -> list[int]:
        """The indices of water and of the flooded classes, excluding buildings."""
        return sorted({*self.flooded_indices, *self.get_kind_indices("water")} - set(self.get_kind_indices("building")))

    @property
    def canopy_indices(self) -> list[int]:
        """The indices of the tree classes, which occlude the ground. They are detected by name or synonym."""
        return [
            index
            for index, scheme_class in enumerate(self.classes)
            if any(map(_CANOPY_PATTERN.search, (scheme_class.name, *scheme_class.words))) and not scheme_class.flooded
        ]

    def get_kind_indices(self, kind: Kind) -> list[int]:
        """Return the indices of the classes of `kind`, both flooded and dry."""
        return [index for index, scheme_class in enumerate(self.classes) if scheme_class.kind == kind]

    def has_flooded_class(self, kind: str) -> bool:
        """Return True if `kind` has a flooded class."""
        return any(scheme_class.flooded and scheme_class.kind == kind != "other" for scheme_class in self.classes)

    def find_rarest_other_class(self, pixel_counts: Array) -> int | None:
        """Return the index of the scored class of kind `other` with the lowest of `pixel_counts`, (classes,)."""
        candidates = [
            index
            for index in self.indices_by_name
            if index in self.get_kind_indices("other") and self.classes[index].scored
        ]
        return min(candidates, key=pixel_counts.__getitem__, default=None)

    def resolve_class_names(self, *names: str) -> list[int]:
        """Return the class indices for `names`, each of which is a class name or a kind such as `road`."""
        kind_to_indices = {
            scheme_class.kind: self.get_kind_indices(scheme_class.kind)
            for scheme_class in self.classes
            if scheme_class.kind != "other"
        }
        name_to_indices: dict[str, list[int]] = {name: [index] for index, name in enumerate(self.names)}
        name_to_indices |= {kind: indices for kind, indices in kind_to_indices.items() if kind not in name_to_indices}
        if unknown_names := [name for name in names if name not in name_to_indices]:
            raise InputError(
                f"'{unknown_names[0]}' is not a class of {self.name}. Give one of: {', '.join(name_to_indices)}"
            )
        return list(dict.fromkeys(index for name in names for index in name_to_indices[name]))


def load_scheme(name_or_path: str) -> Scheme:
    """Load the scheme `name_or_path`, which is the name of a built-in scheme or the path of a YAML file."""
    built_in_paths = {path.stem: path for path in sorted(_BUILT_IN_DIRECTORY.glob("*.yaml"))}
    path = built_in_paths.get(name_or_path.lower(), Path(name_or_path))
    if not path.is_file():
        raise InputError(f"{name_or_path} is not a class scheme. Give {', '.join(built_in_paths)} or a YAML file.")
    # Load scalars as strings, since YAML would read the colours 001122 and 12E300 as numbers.
    return validate_model(Scheme, read_yaml(path, "base"), path)
