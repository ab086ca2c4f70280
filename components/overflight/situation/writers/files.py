"""Writing all output files of a situation."""

from pathlib import Path

from overflight.core.files import write_json
from overflight.core.scheme import Scheme
from overflight.data.situation_files import BUILDINGS_CSV, SITUATION_GPKG, SITUATION_HTML, SITUATION_JSON, SITUATION_KMZ
from overflight.situation.site import BUILDINGS
from overflight.situation.situation import Situation
from overflight.situation.writers.geopackage import write_geopackage
from overflight.situation.writers.kmz import write_kmz
from overflight.situation.writers.listing import VisibleFeatures, list_features, write_buildings_csv
from overflight.situation.writers.page import write_page
from overflight.situation.writers.page_data import PageOptions

__all__ = ["PageOptions", "write_layers_and_totals", "write_situation_files"]


def write_layers_and_totals(directory: Path, situation: Situation, scheme: Scheme, *, geojson: bool = False) -> None:
    """Write only the GeoPackage and the JSON file of `write_situation_files`, which `ask` reads."""
    writer = write_geopackage(directory / SITUATION_GPKG, situation)
    if geojson:
        writer.export_geojson()
    write_json(directory / SITUATION_JSON, situation.compute_totals() | {"scheme": scheme.model_dump()})


def write_situation_files(
    directory: Path, situation: Situation, options: PageOptions, scheme: Scheme, *, geojson: bool = False
) -> None:
    """Write the GeoPackage, JSON, CSV, page and KMZ of `situation` into `directory`, which holds its orthophotos.

    `scheme` is the model's class scheme. With `geojson`, each layer is also written as GeoJSON.
    """
    write_layers_and_totals(directory, situation, scheme, geojson=geojson)
    buildings = list_features(situation, BUILDINGS)
    write_buildings_csv(directory / BUILDINGS_CSV, situation, buildings)
    features = VisibleFeatures.from_situation(situation, buildings)
    orthophoto_paths = sorted(directory.glob("orthophoto*.tif"))
    write_page(directory / SITUATION_HTML, situation, features, orthophoto_paths, options)
    write_kmz(directory / SITUATION_KMZ, situation, features, orthophoto_paths, options)
