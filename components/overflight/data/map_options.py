"""The options of `map`, defined once for the command line, Python, Prefect, HTTP and the app.

To add an option, add a field to `MapOptions`. Its flag, help text, keyword, validation and storage follow from it.
The file that a stored option of type `Path` names is copied into the output directory.
"""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from overflight.core.errors import InputError
from overflight.core.times import parse_time

UNSET = "none"
"""The value that deletes a stored option."""
_LAYERS_BY_QUALIFIER = {
    f"{name}_{suffix}": name for name in ("buildings", "roads", "permanent_water") for suffix in ("layer", "filter")
} | {"people": "buildings"}
"""The options that qualify a layer option."""


def _define_option(description: str, metavar: str | None = None, *, stored: bool = True) -> Any:
    """Return a field with the help text `description`. Without a `metavar`, it is a boolean flag."""
    return Field(None, description=description, json_schema_extra={"metavar": metavar, "stored": stored})


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


_CommaSeparated = BeforeValidator(_split_commas)
_Time = Annotated[datetime, BeforeValidator(lambda value: parse_time(value) if isinstance(value, str) else value)]


class MapOptions(BaseModel):
    """The options of one call of `map`. None means that the option was not given, so that a stored value applies."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    buildings: Path | None = _define_option("your building footprints or address points, in any vector format", "LAYER")
    roads: Path | None = _define_option("your road centre lines, in any vector format", "LAYER")
    safe_places: Path | None = _define_option(
        "destinations such as shelters; a building with a dry route to one is not cut off", "LAYER"
    )
    permanent_water: Path | None = _define_option(
        "lakes and rivers as polygons, or the result directory of a dry day; water outside them is flood water", "LAYER"
    )
    before: Path | None = _define_option("another, earlier result directory, to report what has changed", "DIR")
    review: Path | None = _define_option("a file of review decisions, to apply them", "FILE", stored=False)
    flown_at: _Time | None = _define_option(
        "when the inputs of this command were taken, such as 2026-06-01T14:30; it overrides their tags",
        "TIME",
        stored=False,
    )
    remove: bool | None = _define_option(
        "delete the results of the inputs from the output directory, instead of mapping them; "
        "an input may also be a name in summary.csv, or the date of a flight",
        stored=False,
    )
    buildings_layer: str | None = _define_option("the layers of --buildings to use", "NAME,...")
    roads_layer: str | None = _define_option("the layers of --roads to use", "NAME,...")
    permanent_water_layer: str | None = _define_option("the layers of --permanent-water to use", "NAME,...")
    buildings_filter: str | None = _define_option("the buildings to use, as in FIELD=A,B;FIELD!=C", "CONDITIONS")
    roads_filter: str | None = _define_option("the roads to use, as in FIELD=A,B;FIELD!=C", "CONDITIONS")
    permanent_water_filter: str | None = _define_option("the water to use, as in FIELD=A,B;FIELD!=C", "CONDITIONS")
    people: str | None = _define_option("the attribute of --buildings with the number of residents", "FIELD")
    dem: Path | None = _define_option("a terrain model in metres or feet, to estimate the water depth", "RASTER")
    show_fields: Annotated[tuple[str, ...], _CommaSeparated] | None = _define_option(
        "attributes of your layers that situation.html and situation.kmz may hold, besides the name or address",
        "FIELD,...",
    )
    incident: str | None = _define_option("the name of the incident, for the heading of the briefing", "NAME")
    author: str | None = _define_option("who signs the briefing", "NAME")
    geojson: bool | None = _define_option("also write the layers as GeoJSON in WGS84")
    ensemble: bool | None = _define_option("use the model's whole ensemble, which is slower, instead of its student")
    bands: Annotated[tuple[int, ...], _CommaSeparated] | None = _define_option(
        "the file's bands to give the model, in order", "3,2,1"
    )
    scale: Literal["auto"] | Annotated[tuple[float, float], _CommaSeparated] | None = _define_option(
        "the pixel values that are black and white, or auto", "LOW,HIGH"
    )
    resolution: Literal["native"] | float | None = _define_option(
        "the ground resolution in metres per pixel, or native to never resample", "METRES"
    )

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Validate `keywords`, which may be text as typed. An `InputError` names the option and the value.

        A keyword whose value is None or "" is not given. One whose value is `UNSET` is in `model_fields_set`, as None.
        """
        values = {
            name: None if str(value).lower() == UNSET else value
            for name, value in keywords.items()
            if value is not None and str(value)
        }
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[-1]
            name = str(details["loc"][0])
            if name not in cls.model_fields:
                raise InputError(f"map has no option {name}. Use one of: {', '.join(cls.model_fields)}.") from None
            problem = details.get("ctx", {}).get("error") or f"expected {cls.model_fields[name].description}."
            raise InputError(f"{get_flag(name)} {keywords[name]}: {problem}") from None

    def merge_options(self, newer: Self) -> Self:
        """Return a copy in which the options that were given in `newer` replace those of `self`.

        If a layer is deleted, or replaced by a file of another name, the options that qualify it are deleted too.
        """
        updates = {name: getattr(newer, name) for name in newer.model_fields_set}
        for qualifier, name in _LAYERS_BY_QUALIFIER.items():
            if name in updates and Path(updates[name] or "").name != Path(getattr(self, name) or "").name:
                updates.setdefault(qualifier, None)
        return self.model_copy(update=updates)

    def check_dependencies(self) -> None:
        """Raise `InputError` if an option qualifies a layer that is missing."""
        for qualifier, name in _LAYERS_BY_QUALIFIER.items():
            if getattr(self, qualifier) and not getattr(self, name):
                raise InputError(f"{get_flag(qualifier)} applies to {get_flag(name)}. Give that option too.")

    def format_flags(self, names: Iterable[str]) -> str:
        """Return the options `names` as they are typed on the command line."""
        words = []
        for name in names:
            value = getattr(self, name)
            text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            words += [get_flag(name), text] if get_metavar(name) else [get_flag(name)]
        return " ".join(words)

    def get_layer_paths(self) -> dict[str, Path]:
        """Return the path of each stored option that names a file, by option name."""
        return {name: path for name, path in self if isinstance(path, Path) and is_stored_option(name)}


def format_docstring_arguments(indent: int) -> str:
    """Return a line for each option in the `Args` section of a docstring. Each but the first has `indent` spaces."""
    descriptions = {name: field.description or "" for name, field in MapOptions.model_fields.items()}
    return ("\n" + " " * indent).join(f"{name}: {text[0].upper()}{text[1:]}." for name, text in descriptions.items())


def get_flag(name: str) -> str:
    """Return the command-line flag of the option `name`, such as `--safe-places` for `safe_places`."""
    return "--" + name.replace("_", "-")


def _get_metadata(name: str) -> Any:
    return MapOptions.model_fields[name].json_schema_extra


def get_metavar(name: str) -> str | None:
    """Return the placeholder for the value of the option `name`, or None if it is a boolean flag."""
    return _get_metadata(name)["metavar"]  # type: ignore[no-any-return]


def is_stored_option(name: str) -> bool:
    """Return True if the option `name` is stored in the output directory, and False if it applies to one call."""
    return bool(_get_metadata(name)["stored"])
