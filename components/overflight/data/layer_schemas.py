"""The rules that select among the features of a layer: published schemas, and the user's filter."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Self

import numpy as np
import shapely
from pydantic import BaseModel, ConfigDict
from ruamel.yaml import YAML

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.data.vector_features import Features

Rule = dict[str, str]
"""A regular expression for the value of each named field."""


class LayerSchema(BaseModel):
    """The rules of one published schema."""

    model_config = ConfigDict(extra="forbid")

    name: str | None = None
    detect: list[Rule] = [{}]
    """A layer follows the schema if, for one of these rules, each field has a matching value in some feature."""
    include: Rule = {}
    """If not empty, a feature must match one of these fields."""
    include_points: Rule = {}
    """Further fields that admit a point."""
    exclude: Rule = {}
    """A feature that matches one of these fields is omitted..."""
    unless: Rule = {}
    """...unless it also matches one of these."""

    def is_followed_by(self, features: Features) -> bool:
        """Return True if `features` meet one of the rules in `detect`."""
        return any(
            all(map(features.has_field, rule)) and all(features.match_values(*item).any() for item in rule.items())
            for rule in self.detect
        )

    def find_omissions(self, features: Features, overridden_fields: Collection[str]) -> Array:
        """Return the reason to omit each of `features`, or "". The user's filter decides `overridden_fields`."""
        reasons = np.full(len(features.shapes), "", object)
        if self.include and not self.include.keys() & overridden_fields:
            is_point = shapely.get_dimensions(features.shapes) == 0
            mask = ~(
                _match_any_field(features, self.include) | (is_point & _match_any_field(features, self.include_points))
            )
            name = next(filter(features.has_field, self.include), next(iter(self.include)))
            default_reason = f"no {name} tag" if len(self.include) == 1 else "another kind"
            reasons[mask] = [f"{name}={text}" if text else default_reason for text in features.get_texts(name)[mask]]
        is_exempt = _match_any_field(features, self.unless)
        for name, pattern in self.exclude.items():
            if name not in overridden_fields and (mask := features.match_values(name, pattern) & ~is_exempt).any():
                reasons[mask] = f"{name}=" + features.get_texts(name)[mask]
        return reasons


def _match_any_field(features: Features, rule: Rule) -> Array:
    mask = np.zeros(len(features.shapes), bool)
    for name, pattern in rule.items():
        mask |= features.match_values(name, pattern, all)
    return mask


class FeatureKind(BaseModel):
    """How to recognise roads, buildings, water or safe places."""

    model_config = ConfigDict(extra="forbid")

    layer_names: str
    """A regular expression that is found in the name of a layer of this kind."""
    other_layer_names: str = "(?!)"
    """A regular expression that is found in the name of a layer of another kind. It overrides `layer_names`."""
    schemas: list[LayerSchema] = []
    """The first one that a layer follows applies."""

    def detect_schema(self, features: Features) -> LayerSchema:
        """Return the schema of `features`. The default one omits nothing."""
        return next((schema for schema in self.schemas if schema.is_followed_by(features)), LayerSchema())


@cache
def load_feature_kind(kind: str) -> FeatureKind:
    """Return the entry `kind` of `layer_schemas.yaml`."""
    entries = YAML(typ="safe").load(files("overflight.data").joinpath("layer_schemas.yaml").read_bytes())
    return FeatureKind.model_validate(entries[kind])


@dataclass(frozen=True)
class FilterCondition:
    """One condition of a filter option: `FIELD=A,B` or `FIELD!=A,B`."""

    field_name: str
    values: list[str]
    is_negated: bool

    @classmethod
    def parse_filter(cls, text: str) -> list[Self]:
        """Parse the conditions in `text`, which are separated by semicolons."""
        conditions = []
        for clause in filter(str.strip, text.split(";")):
            if not (match := re.fullmatch(r"([^=!<>]+)(!=|==?)([^=]*)", clause)):
                raise InputError(
                    f"the filter '{clause}' is invalid. Write FIELD=VALUE,VALUE or FIELD!=VALUE,VALUE, "
                    "and separate several conditions with semicolons."
                )
            name, *values = (word.strip().strip("'\"") for word in (match[1], *match[3].lower().split(",")))
            conditions.append(cls(name, values, match[2] == "!="))
        return conditions

    def match_features(self, features: Features) -> Array:
        """Return a bool mask of the `features` that meet the condition."""
        pattern = "|".join(map(re.escape, self.values))
        mask = features.match_values(self.field_name, pattern, any if self.is_negated else all)
        return ~mask if self.is_negated else mask
