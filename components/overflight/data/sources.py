"""The header of one image to map: its kind, camera tags and capture time. Each is parsed on first use, once."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from PIL import Image

from overflight.core.errors import InputError
from overflight.core.times import parse_time
from overflight.data.camera_tags import CameraTags, read_camera_tags
from overflight.data.images import LoadedImage, is_mosaic_file, load_photo
from overflight.data.paths import VIDEO_SUFFIXES, find_sidecars
from overflight.data.read_options import DEFAULT_READ_OPTIONS, InputSpec, ReadOptions

_RASTER_TIME_TAGS = (
    "ACQUISITIONDATETIME",
    "ACQUISITION_DATETIME",
    "ACQUISITION_START",
    "ACQUISITION_DATE",
    "EXIF_DATETIMEORIGINAL",
    "TIFFTAG_DATETIME",
)
"""In order of preference. Some programs write the time of processing into the last one."""


class SourceKind(StrEnum):
    """How an image is read. A mosaic is read in windows, and a photo whole, and a video is split into photos."""

    PHOTO = "photo"
    MOSAIC = "mosaic"
    VIDEO = "video"


@dataclass(frozen=True)
class RasterHeader:
    """The metadata of a mosaic that identifies it."""

    capture_time: datetime | None
    dependency_paths: tuple[Path, ...]
    """Its sidecars, and the sources of a virtual raster."""


@dataclass(frozen=True)
class ImageSource:
    """An image file, with the options for reading it."""

    path: Path
    options: ReadOptions = DEFAULT_READ_OPTIONS
    fitted_extent_m: float | None = None
    """The ground distance along a photo's longer side according to its fitted pose. It overrides the tags."""

    @cached_property
    def kind(self) -> SourceKind:
        """`PHOTO` for a file that cannot be opened, so that `load_image` reports the error."""
        if self.path.suffix.lower() in VIDEO_SUFFIXES:
            return SourceKind.VIDEO
        with suppress(InputError, OSError):
            if is_mosaic_file(self.path, self.options):
                return SourceKind.MOSAIC
        return SourceKind.PHOTO

    @property
    def is_mosaic(self) -> bool:
        return self.kind == SourceKind.MOSAIC

    @cached_property
    def tags(self) -> CameraTags:
        """The camera tags, which are empty for a mosaic, and after an error that `load_image` reports."""
        with suppress(InputError):
            return CameraTags() if self.is_mosaic else read_camera_tags(self.path)
        return CameraTags()

    @cached_property
    def pixel_count(self) -> int:
        """The width times the height of a photo, or 0 if Pillow cannot open it."""
        with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError), Image.open(self.path) as image:
            return image.width * image.height
        return 0

    @cached_property
    def raster_header(self) -> RasterHeader:
        """The header of a mosaic. `InputError` is raised if GDAL cannot open it."""
        from overflight.data.rasters import open_raster  # GDAL is slow to load.

        with open_raster(self.path) as raster:
            tags = {name.upper(): value for name, value in (raster.tags() | raster.tags(ns="IMAGERY")).items()}
            dependency_paths = tuple(path for path in map(Path, raster.files[1:]) if path.is_file())
        dependency_paths += tuple(path for path in find_sidecars(self.path) if path not in dependency_paths)
        for name in _RASTER_TIME_TAGS:
            with suppress(KeyError, InputError):
                return RasterHeader(parse_time(tags[name]), dependency_paths)
        return RasterHeader(None, dependency_paths)

    @property
    def capture_time(self) -> datetime | None:
        """The time in the tags, or None."""
        return self.raster_header.capture_time if self.is_mosaic else self.tags.time

    def load_image(self, input_spec: InputSpec) -> LoadedImage:
        """Decode an image that is not a mosaic, at the working resolution of `input_spec`."""
        tags = self.tags if self.tags.position else read_camera_tags(self.path)
        return load_photo(self.path, input_spec, self.options, self.fitted_extent_m or tags.ground_extent_m)
