"""Vector layers: reading any format, and writing GeoPackage and GeoJSON."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS
from rasterio.errors import CRSError

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.data.coordinate_tables import NotALayerError
from overflight.data.feature_names import format_feature_name
from overflight.data.vector_files import iter_datasets
from overflight.data.vector_formats import RawLayer, iter_raw_layers


def make_polygons_valid(geometries: Any) -> Any:
    """Return `geometries` as an array, repairing those that smoothing or reprojection made invalid."""
    geometries = np.array(geometries, object)
    is_invalid = ~shapely.is_valid(geometries)
    geometries[is_invalid] = shapely.make_valid(geometries[is_invalid], method="structure", keep_collapsed=False)
    return geometries


class LayerWriter:
    """Writes the layers of a new GeoPackage in batches. A write failure raises `OSError`."""

    def __init__(self, path: Path, crs: CRS | None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._crs = crs
        self._layers: list[str] = []

    def append_features(
        self, layer: str, geometry_type: str, geometries: Any, fields: Mapping[str, Sequence[Any] | np.ndarray]
    ) -> None:
        """Append `geometries` of `geometry_type` to `layer`, with the attribute columns `fields`.

        The first call creates the layer, even with no features. A masked value is written as null.
        """
        geometries = np.array(geometries, object)
        if layer in self._layers and not len(geometries):
            return
        columns = [values if isinstance(values, np.ndarray) else np.array(values, object) for values in fields.values()]
        with self._convert_write_errors():
            pyogrio.raw.write(
                self.path,
                shapely.to_wkb(geometries),
                [np.ma.getdata(column) for column in columns],
                list(fields),
                [np.ma.getmaskarray(column) for column in columns],
                layer=layer,
                driver="GPKG",
                geometry_type=geometry_type,
                crs=self._crs.to_wkt() if self._crs else None,
                promote_to_multi=geometry_type.startswith("Multi"),
                append=layer in self._layers,
                dataset_options={"VERSION": "1.2"},  # Later versions cause a warning in older QGIS.
            )
        if layer not in self._layers:
            self._layers.append(layer)

    def add_table(self, name: str, fields: Mapping[str, np.ndarray]) -> None:
        """Write the columns `fields` as the table `name`, which has no geometry."""
        with self._convert_write_errors():
            pyogrio.raw.write(self.path, None, list(fields.values()), list(fields), layer=name, driver="GPKG")

    def export_geojson(self) -> None:
        """Export each layer to a GeoJSON file next to the GeoPackage, in WGS84 and split at the antimeridian."""
        for layer in self._layers:
            slug = "".join(character if character.isalnum() else "_" for character in layer)
            output_path = self.path.with_suffix(
                ".geojson" if layer == self.path.stem == "photos" else f".{slug}.geojson"
            )
            with self._convert_write_errors(), pyogrio.open_arrow(self.path, layer=layer) as (meta, features):
                pyogrio.write_arrow(
                    features,
                    output_path,
                    layer=layer,
                    driver="GeoJSON",
                    geometry_name=meta["geometry_name"],
                    geometry_type=meta["geometry_type"],
                    crs=meta["crs"],
                    layer_options={"RFC7946": "YES", "COORDINATE_PRECISION": "9"},
                )

    @contextmanager
    def _convert_write_errors(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (DataLayerError, DataSourceError) as error:
            raise OSError(f"could not write {self.path.name}: {error}") from error


LAYER_SUFFIXES = frozenset({".geojson", ".gpkg", ".shp"})


@dataclass(frozen=True)
class Layer:
    """A vector layer whose features have valid 2D geometries."""

    name: str
    crs: CRS
    geometries: Array
    fields: dict[str, Array]
    dtypes: dict[str, str]
    """The stored dtype of each field. An integer field that contains a null is read as float."""
    omitted: list[str] = field(default_factory=list)
    """The row and the name of each stored feature that has no valid position."""
    is_kml_folder: bool = False


def read_layers(
    path: Path, max_features: int | None = None, is_selected: Callable[[str], bool] = lambda name: True
) -> list[Layer]:
    """Read each layer that has geometry and whose name passes `is_selected` from a file, archive or directory.

    Raises:
        InputError: A layer is invalid, or has more than `max_features` features. The message omits `path`.
    """
    if not path.exists():
        raise InputError("the file does not exist. Check the path.")
    layers = []
    errors = []
    with TemporaryDirectory() as scratch_name:
        scratch_directory = Path(scratch_name)
        dataset_paths = list(iter_datasets(path, scratch_directory))
        for dataset_path in dataset_paths:
            is_kml = dataset_path.suffix.lower() in (".kml", ".kmz")
            try:
                raw_layers = iter_raw_layers(
                    dataset_path, scratch_directory, max_features and max_features + 1, is_selected
                )
                layers += [_validate_layer(layer, max_features, is_kml=is_kml) for layer in list(raw_layers)]
            except NotALayerError as error:
                errors.append(error)
    if len(errors) == len(dataset_paths):
        raise (
            errors[0] if errors else InputError("it contains no vector file. Give a GeoJSON, GeoPackage or Shapefile.")
        )
    return layers


def _validate_layer(layer: RawLayer, max_features: int | None, *, is_kml: bool) -> Layer:
    """Check the size and the CRS of `layer`, repair its geometries, and omit the features that have none."""
    if max_features and len(layer.geometries) > max_features:
        raise InputError(f"the layer '{layer.name}' has over {max_features:,} features. Clip it to the surveyed area.")
    try:
        crs = CRS.from_user_input(layer.crs)
    except CRSError as error:
        raise InputError(
            f"the layer '{layer.name}' has no coordinate system. Assign one, such as a .prj file."
        ) from error
    # This also orients the rings of valid polygons, on which the IDs of buildings depend.
    geometries = shapely.make_valid(shapely.force_2d(layer.geometries), method="structure", keep_collapsed=False)
    keep_mask = ~shapely.is_missing(geometries) & ~shapely.is_empty(geometries)
    if crs.is_geographic and keep_mask.any() and np.abs(shapely.total_bounds(geometries[keep_mask])[[1, 3]]).max() > 90:
        raise InputError(
            f"the layer '{layer.name}' has a coordinate system in degrees, but latitudes outside -90 to 90. "
            "Assign the correct CRS in a GIS."
        )
    omitted = []
    for index in np.flatnonzero(~keep_mask).tolist():
        location = f"line {layer.line_numbers[index]}" if layer.line_numbers else f"feature {index + 1}"
        name = format_feature_name({key: column[index] for key, column in layer.fields.items()})
        omitted.append(f"{name} ({location})" if name else location)
    fields = {name: column[keep_mask] for name, column in layer.fields.items()}
    return Layer(layer.name, crs, geometries[keep_mask], fields, layer.dtypes, omitted, is_kml)
