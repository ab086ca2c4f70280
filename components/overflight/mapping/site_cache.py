"""The blended rasters of each site, cached under a hash of its views, so that a review or a layer blends nothing."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import rasterio
import shapely

from overflight import __version__
from overflight.bundle.manifest import BundleManifest
from overflight.core.files import hash_values, read_json, write_directory_atomically, write_json
from overflight.inference.ensemble import EnsembleSpec
from overflight.photogrammetry.blending import Blender, BlendReport
from overflight.photogrammetry.flights import ImagePass
from overflight.photogrammetry.views import OrthorectifiedMosaic
from overflight.vectorization.prediction_raster import PredictionRaster

_REPORT_FILENAME = "report.json"
_PREDICTION_FILENAME, _ORTHOPHOTO_FILENAME, _CLASSES_FILENAME = "ground.tif", "orthophoto.tif", "classes.tif"


@dataclass(frozen=True)
class BlendedSite:
    """The passes of one site, and the rasters that they give."""

    passes: Sequence[ImagePass]
    directory: Path
    """Holds the rasters, and anything else that is cached for these passes."""
    prediction_path: Path
    orthophoto_path: Path
    is_uncertain: bool
    """The argument of `PredictionRaster`."""
    report: BlendReport

    @property
    def classes_path(self) -> Path:
        return self.directory / _CLASSES_FILENAME


@dataclass(frozen=True)
class SiteCache:
    """Blends sites for the model `manifest`, with the repair settings of `ensemble_spec`, into `directory`."""

    directory: Path
    manifest: BundleManifest
    ensemble_spec: EnsembleSpec

    def get_site(self, passes: Sequence[ImagePass]) -> BlendedSite:
        """Return the site of `passes`, which are blended unless they are cached. A single mosaic is used as it is."""
        scheme, pixel_m = self.manifest.scheme, self.manifest.ground_resolution
        pass_keys = [
            ([view.key for view in image_pass.views], [image_pass.get_order(other) for other in passes[:index]])
            for index, image_pass in enumerate(passes)
        ]
        model_key = scheme.model_dump_json(), pixel_m, self.ensemble_spec.repair.model_dump_json()
        directory = self.directory / hash_values(__version__, model_key, pass_keys)[:24]
        view = passes[0].views[0]
        mosaic = view if len(passes) == 1 and isinstance(view, OrthorectifiedMosaic) else None

        def get_paths(parent: Path) -> tuple[Path, Path]:
            if mosaic:
                return mosaic.prediction_path, mosaic.orthophoto_path
            return parent / _PREDICTION_FILENAME, parent / _ORTHOPHOTO_FILENAME

        if not directory.exists():
            with write_directory_atomically(directory) as temporary_directory:
                paths = get_paths(temporary_directory)
                report = (
                    BlendReport({0: mosaic.outline}, {})
                    if mosaic
                    else Blender(passes, scheme, self.ensemble_spec, pixel_m).write_rasters(*paths)
                )
                with rasterio.open(paths[0]) as raster:
                    PredictionRaster(raster).write_classes(temporary_directory / _CLASSES_FILENAME, scheme)
                write_json(
                    temporary_directory / _REPORT_FILENAME,
                    [{label: shape.wkb_hex for label, shape in shapes.items()} for shapes in vars(report).values()],
                )
        report = BlendReport(
            *(
                {int(label): shapely.from_wkb(text) for label, text in shapes.items()}
                for shapes in read_json(directory / _REPORT_FILENAME)
            )
        )
        return BlendedSite(passes, directory, *get_paths(directory), bool(mosaic and mosaic.is_uncertain), report)

    def remove_other_sites(self, used_directories: set[Path]) -> None:
        """Delete every cached site except `used_directories`."""
        for directory in set(self.directory.glob("[!.]*")) - used_directories:
            shutil.rmtree(directory, ignore_errors=True)
