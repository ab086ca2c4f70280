"""Discovery of the files to map. Every file that may be imagery becomes an input, so that it gets a summary row."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from overflight.core.errors import InputError
from overflight.core.files import hash_file, hash_values
from overflight.core.output_manifest import OutputManifest
from overflight.data.paths import IMAGE_SUFFIXES, VIDEO_SUFFIXES, escape_undecodable_bytes, list_directory
from overflight.data.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from overflight.data.sources import ImageSource, SourceKind
from overflight.mapping.records import SITUATION_MANIFEST
from overflight.mapping.summary import Status

STATE_DIRECTORY = ".overflight-map"
"""The subdirectory that marks an output directory of `map`, and holds the record of each input."""
RESULT_DIRECTORIES = MASKS, CONFIDENCE, LAYERS, OVERLAYS, PREVIEWS, ADDED = (
    "masks",
    "confidence",
    "layers",
    "overlays",
    "previews",
    "added",
)
_SUPPORTED_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".img", ".jp2", ".ntf", ".vrt", ".gtiff"}
_CAMERA_SUFFIXES = frozenset(
    {".3fr", ".arw", ".avif", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".ecw", ".erf", ".fff", ".gpr", ".heic", ".heif"}
    | {".hif", ".iiq", ".insp", ".jxl", ".kdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw"}
    | {".rw2", ".rwl", ".sid", ".sr2", ".srf", ".srw", ".x3f"}
)
_OTHER_IMAGE_SUFFIXES = frozenset(
    {".bil", ".bip", ".bsq", ".exr", ".gif", ".j2k", ".jfif", ".jpe", ".pgm", ".ppm", ".psd", ".tga"}
)
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|II[*+]\0|MM\0[*+]|RIFF....WEBP|....ftyp(hei|mif1|avi|crx)", re.DOTALL
)
_SITE_RASTER_PATTERN = re.compile(r"(orthophoto|classes)(-\d+)?\.tif")
_SIDECAR_SUFFIXES = frozenset({".ovr", ".msk", ".thm", ".scr", ".aux"})
"""Overviews, masks and thumbnails, which have an image format but are not inputs."""
_UNSUPPORTED_FORMAT = Status.FAILED, "the file format is not supported. Export the image as JPEG or GeoTIFF."
_VIDEO_ID_BYTES = 2**20


@dataclass(frozen=True)
class FrameOrigin:
    """The video from which an input was extracted."""

    source: str
    video_id: str
    is_complete: bool
    """True if the whole video was decoded and has positions, so that its frames replace those of an earlier run."""


@dataclass(frozen=True)
class InputFile:
    """One input file, with its names in the results."""

    image: ImageSource
    display_name: str
    """The value of the summary's `image` column."""
    name: str
    """The relative path of its results under each of `RESULT_DIRECTORIES`, without a suffix."""
    directory_name: str
    """The name of its input directory, which distinguishes it from another flight's photo of the same name."""
    rejection: tuple[Status, str] | None = None
    """The status and the reason, if discovery has already established that the file cannot be mapped."""
    content: str = ""
    """The result of `hash_content`, or "" if it is not known."""
    flown_at: datetime | None = None
    """The capture time that overrides the tags."""
    origin: FrameOrigin | None = None
    run_id: str = ""
    """The value for `InputRecord.run_id`."""

    @property
    def path(self) -> Path:
        return self.image.path

    @property
    def is_mosaic(self) -> bool:
        return not self.rejection and self.image.is_mosaic

    @property
    def is_video(self) -> bool:
        return not self.rejection and self.image.kind == SourceKind.VIDEO

    @property
    def source(self) -> str:
        return f"{self.origin.source}/{self.path.stem}" if self.origin else escape_undecodable_bytes(str(self.path))

    def hash_content(self) -> str:
        """Return the hash that identifies the input. That of a virtual raster includes its sources.

        That of a video covers only its start, which a cut-off copy shares.
        """
        if self.is_video:
            with suppress(OSError), self.path.open("rb") as file:
                return hashlib.sha256(file.read(_VIDEO_ID_BYTES)).hexdigest()
        is_virtual = self.is_mosaic and self.path.suffix.lower() == ".vrt"
        return hash_content(self.path, *(self.image.raster_header.dependency_paths if is_virtual else ()))


def normalise_path(path: Path) -> Path:
    """Return `path` as an absolute path without `..`. Symlinks stay unresolved, since sidecars may be beside them."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def hash_content(*paths: Path) -> str:
    """Return a hash of the contents of `paths` that is independent of their names."""
    try:
        return hash_values([path.stat().st_size for path in paths], [hash_file(path) for path in paths])
    except OSError as error:
        raise InputError(f"the file is unreadable ({error.strerror}). Restore it, or check its permissions.") from error


def find_inputs(input_paths: Sequence[Path], read_options: ReadOptions = DEFAULT_READ_OPTIONS) -> list[InputFile]:
    """List each file in `input_paths` (files or directories) once, excluding the results of earlier runs."""
    candidates: dict[Path, tuple[Path, Path, tuple[Status, str] | None]] = {}
    for input_path in input_paths:
        if not os.path.lexists(input_path):
            raise InputError(f"{input_path} does not exist. Check the path.")
        directory = input_path if input_path.is_dir() else input_path.parent
        format_rejection = _UNSUPPORTED_FORMAT if input_path.suffix.lower() in _CAMERA_SUFFIXES else None
        for relative_path, rejection in (
            _iter_candidates(input_path) if input_path.is_dir() else [(Path(input_path.name), format_rejection)]
        ):
            candidates.setdefault(
                normalise_path(directory / relative_path), (Path(directory.resolve().name), relative_path, rejection)
            )
    if all(rejection and rejection[0] == Status.SKIPPED for _, _, rejection in candidates.values()):
        raise InputError(
            f"{', '.join(map(str, input_paths))}: no photo or raster was found. Give JPEG, PNG, TIFF or MP4 files."
        )
    display_names = _make_unique_names(
        [[relative_path, directory / relative_path] for directory, relative_path, _ in candidates.values()], str
    )
    names = _make_unique_names([[Path(name).with_suffix(""), Path(name)] for name in display_names], normalise_filename)
    return [
        InputFile(
            ImageSource(path, read_options),
            escape_undecodable_bytes(display_name),
            escape_undecodable_bytes(name),
            escape_undecodable_bytes(str(directory)),
            rejection,
        )
        for (path, (directory, _, rejection)), display_name, name in zip(
            candidates.items(), display_names, names, strict=True
        )
    ]


def _iter_candidates(directory: Path) -> Iterator[tuple[Path, tuple[Status, str] | None]]:
    """Yield the relative path and `InputFile.rejection` of each entry in `directory` that needs a summary row."""
    listing = list_directory(directory)
    if error := listing.errors.get(Path()):
        raise InputError(f"{directory}: {error}")
    for relative_path in listing.files:
        if _is_result_file(directory, relative_path):
            continue
        if relative_path.suffix.lower() in _SUPPORTED_SUFFIXES:
            yield relative_path, None
        elif not (directory / relative_path).exists():
            yield relative_path, (Status.FAILED, "the symbolic link is broken or circular. Restore its target.")
        elif _is_unsupported_image(directory / relative_path):
            yield relative_path, _UNSUPPORTED_FORMAT
    yield from ((subdirectory, (Status.FAILED, error)) for subdirectory, error in listing.errors.items())
    yield from (
        (link, (Status.SKIPPED, "the symbolic link points to one of its parent directories."))
        for link in listing.symlink_loops
    )


def _is_unsupported_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in _CAMERA_SUFFIXES | _OTHER_IMAGE_SUFFIXES:
        return True
    if suffix not in _SIDECAR_SUFFIXES and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return bool(_IMAGE_SIGNATURE.match(file.read(16)))
    return False


def _is_result_file(input_directory: Path, relative_path: Path) -> bool:
    if _SITE_RASTER_PATTERN.fullmatch(relative_path.name):
        with suppress(OSError, ValueError):
            manifest_json = (input_directory / relative_path.parent / STATE_DIRECTORY / SITUATION_MANIFEST).read_bytes()
            return relative_path.name in OutputManifest.model_validate_json(manifest_json).names
    return any(
        directory.name in RESULT_DIRECTORIES and (input_directory / directory.parent / STATE_DIRECTORY).is_dir()
        for directory in relative_path.parents
    )


def normalise_filename(name: str) -> str:
    """Return `name` NFC-normalised and case-folded, since some file systems ignore those differences."""
    return unicodedata.normalize("NFC", name).casefold()


def _make_unique_names(candidates: list[list[Path]], key: Callable[[str], str]) -> list[str]:
    """Return one name for each pair in `candidates`, unique under `key`.

    The first of a pair is used unless it collides, then the second, with `~N` appended if that collides too.
    """
    first_choice_counts = Counter(key(row[0].as_posix()) for row in candidates)
    preferred_names = [row[first_choice_counts[key(row[0].as_posix())] > 1].as_posix() for row in candidates]
    names = []
    used_keys = set()
    for name in preferred_names:
        unique_name = name
        suffix_index = 1
        while key(unique_name) in used_keys:
            suffix_index += 1
            unique_name = f"{name}~{suffix_index}"
        used_keys.add(key(unique_name))
        names.append(unique_name)
    return names
