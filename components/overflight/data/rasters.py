"""Opening rasters with GDAL, and their georeferencing."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.crs import CRS
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader, MemoryFile
from rasterio.transform import from_gcps

from overflight.core.errors import InputError, prefix_input_errors
from overflight.data.offline import GDAL_OFFLINE_OPTIONS, MAX_VRT_DEPTH, NETWORK_DRIVERS, read_vrt_sources
from overflight.data.paths import find_sidecars, resolve_gdal_path
from overflight.ops.windows import PixelWindow, create_evenly_spaced_spans, create_window_grid

Raster = Any
"""An open rasterio dataset."""

_SAMPLE_WINDOW_SIZE_PX = 128
_SAMPLE_WINDOWS_PER_AXIS = 6
_MAX_GCP_ERROR = 0.005
"""The maximum residual of a control point from the affine fit, as a fraction of the raster's longer side."""

warnings.simplefilter("ignore", NotGeoreferencedWarning)


@cache
def _list_local_drivers() -> list[str]:
    with rasterio.Env() as environment:
        return [name for name in environment.drivers() if name not in NETWORK_DRIVERS]


@contextmanager
def open_raster(path: Path, *, writes_outputs: bool = False) -> Iterator[Raster]:
    """Open a local raster for reading.

    A raster with ground control points gets the fitted geotransform, and one without a CRS that of its `.prj` file.

    GDAL's errors in the context are converted to an `InputError`, whose message omits `path`.

    Args:
        path: Any raster that GDAL reads without network access.
        writes_outputs: The context also writes rasters, so its errors may concern other files and are not converted.
    """
    if path.suffix.lower() in (".kml", ".kmz"):  # GDAL would follow their links, which may be URLs.
        raise InputError("KML and KMZ overlays are not supported. Export the imagery as a GeoTIFF.")
    path = resolve_gdal_path(path)
    with rasterio.Env(**GDAL_OFFLINE_OPTIONS), ExitStack() as stack:
        with convert_read_errors():
            raster = stack.enter_context(_open_local_raster(path))
            if not is_georeferenced(raster) and len(raster.gcps[0]) >= 3:
                raster = stack.enter_context(_override_georeference(raster, _fit_gcp_transform(raster), raster.gcps[1]))
            if is_georeferenced(raster) and not raster.crs and (crs := _read_projection_file(path)):
                raster = stack.enter_context(_override_georeference(raster, raster.transform, crs))
        if not writes_outputs:
            stack.enter_context(convert_read_errors())
        yield raster


@contextmanager
def convert_read_errors() -> Iterator[None]:
    """Convert GDAL and file access errors in the context to an `InputError` for a missing or unreadable file."""
    try:
        yield
    except FileNotFoundError:
        raise InputError("the file is missing. Restore it.") from None
    except (RasterioError, PermissionError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"the file is unreadable ({str(cause).strip().rstrip('.')}). Replace or remove it.") from error


def _open_local_raster(path: Path, depth: int = 0) -> Raster:
    """Open `path` after checking its VRT sources: GDAL would leave a missing one blank, or fetch a remote one."""
    if depth > MAX_VRT_DEPTH:
        raise InputError(f"the VRT is cyclic, or nested deeper than {MAX_VRT_DEPTH} levels. Build it again.")
    for name, source in read_vrt_sources(path) if not path.is_dir() else ():
        # A path inside an archive, or a subdataset, is not a file. GDAL reports it if it is missing.
        if source.exists() or not (name.startswith("/vsi") or ':"' in name):
            with prefix_input_errors(f"its part {name}"), convert_read_errors():
                _open_local_raster(source.absolute(), depth + 1).close()
    return DatasetReader(path, driver=_list_local_drivers())


def _read_projection_file(path: Path) -> CRS | None:
    """Return the CRS in the `.prj` file beside the raster at `path`, which GDAL ignores for TIFF, JPEG and PNG."""
    for sidecar in find_sidecars(path):
        if sidecar.suffix.lower() == ".prj":
            try:
                return CRS.from_wkt(sidecar.read_text("utf-8-sig", "replace"), morph_from_esri_dialect=True)
            except CRSError:
                raise InputError(f"{sidecar.name} is not a CRS in WKT. Assign the CRS in a GIS.") from None
    return None


def _fit_gcp_transform(raster: Raster) -> rasterio.Affine:
    points = raster.gcps[0]
    transform = from_gcps(points)
    if not transform.is_degenerate:
        fitted = np.array([~transform @ (point.x, point.y) for point in points])
        max_residual = np.linalg.norm(fitted - [(point.col, point.row) for point in points], axis=1).max()
    if transform.is_degenerate or max_residual > max(2, _MAX_GCP_ERROR * max(raster.shape)):
        raise InputError("the control points do not fit an affine transform. Warp the raster, as with gdalwarp -tps.")
    return transform


@contextmanager
def _override_georeference(raster: Raster, transform: rasterio.Affine, crs: CRS | None) -> Iterator[Raster]:
    with MemoryFile(ext="vrt") as memory:
        rasterio.shutil.copy(raster, memory.name, driver="VRT")
        with rasterio.open(memory.name, "r+") as georeferenced:
            georeferenced.transform = transform
            if crs:
                georeferenced.crs = crs
        with rasterio.open(memory.name) as georeferenced:
            yield georeferenced


def is_georeferenced(raster: Raster) -> bool:
    """Return True if `raster` has a geotransform."""
    return bool(not raster.transform.is_identity)


def get_sample_windows(raster: Raster) -> list[PixelWindow]:
    """Return small windows spaced evenly from corner to corner of `raster`, to sample it without a full read."""
    return create_window_grid(
        raster.shape, _SAMPLE_WINDOW_SIZE_PX, partial(create_evenly_spaced_spans, max_count=_SAMPLE_WINDOWS_PER_AXIS)
    )
