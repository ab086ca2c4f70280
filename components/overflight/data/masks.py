"""Mask input and output. Index, palette, RGB and binary files are all read as class indices of a scheme."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.errors import InputError, format_truncated_list
from overflight.core.files import write_file_atomically
from overflight.core.scheme import Scheme
from overflight.data.mask_files import MaskFile, MaskValue, decode_mask
from overflight.data.paths import find_files

MaskEncoding = Literal["source", "indices", "binary"]
"""The encoding of a mask's values: the scheme's source values, its class indices, or black and white."""
ValueMapping = Mapping[MaskValue, int]

ADDED_DIRECTORY = "added"
"""The subdirectory, next to repaired masks, of the layers that show the pixels that repair added."""
_BLACK = "#000000"
_COLOUR_TOLERANCE = 8
"""The maximum difference per channel from a class's colour, as caused by a colour profile or lossy coding."""


def find_masks(path: Path) -> dict[Path, Path]:
    """Map relative names to paths for the masks in the directory `path`, or for the single file `path`."""
    if path.is_file():
        return {Path(path.name): path}
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Check the path.")
    names = set(find_files(path))
    added_layers = {Path(ADDED_DIRECTORY, name) for name in names}
    if not names:
        raise InputError(f"{path} contains no masks. Give a directory of PNG or TIFF files.")
    return {name: path / name for name in sorted(names - added_layers)}


def read_mask(path: Path, scheme: Scheme, encoding: MaskEncoding = "source", notes: set[str] | None = None) -> Mask:
    """Read a mask as (height, width) uint8 class indices, with its EXIF orientation applied.

    Args:
        path: An index, palette or RGB image, or a raster of any numeric dtype. Declared nodata becomes `IGNORE`.
        scheme: Maps the mask's integers or colours to classes.
        encoding: The encoding of its values. A mask with the palette of `scheme` is always read as indices.
        notes: Receives a message for each heuristic that was applied.

    Raises:
        InputError: The file is unreadable, or has a value that is not in `scheme`. The message omits `path`.
    """
    notes = set() if notes is None else notes
    mask_file = decode_mask(path)
    if has_scheme_palette(mask_file, scheme):
        encoding = "indices"
    if encoding == "binary":
        black_index = scheme.value_to_index.get(0, 0)
        class_indices = [1 - black_index if colour.mean() >= 128 else black_index for colour in mask_file.colours]
    else:
        value_to_index = get_value_mapping(scheme, encoding)
        keys = get_mask_values(mask_file, value_to_index, scheme)
        snapped_keys = [_snap_colour(key, value_to_index) for key in keys]
        if snapped_keys != keys:
            notes.add("Some mask colours are slightly off, and were read as the nearest class's.")
        if unknown_indices := [index for index, key in enumerate(snapped_keys) if key not in value_to_index]:
            raise _create_unknown_values_error(mask_file, unknown_indices, keys, scheme, path)
        class_indices = [value_to_index[key] for key in snapped_keys]
    mask = mask_file.remap_values(np.array(class_indices, np.uint8))
    if mask_file.transparent is not None:
        mask[mask_file.transparent] = transparent_index = _get_transparent_class(scheme, encoding)
        notes.add(
            "Transparent pixels of masks are "
            f"{'ignored' if transparent_index == IGNORE else repr(scheme.names[transparent_index])}."
        )
    if mask_file.nodata is not None:
        mask[mask_file.nodata] = IGNORE
        notes.add("Pixels that a mask declares as nodata are ignored.")
    return mask


def has_scheme_palette(mask_file: MaskFile, scheme: Scheme) -> bool:
    """Return True if `mask_file` has the palette of `scheme`, which identifies a mask that Overflight wrote."""
    return mask_file.palette is not None and np.array_equal(mask_file.palette, scheme.palette)


def get_value_mapping(scheme: Scheme, encoding: MaskEncoding) -> ValueMapping:
    """Return the class index in `scheme` of each integer or colour under `encoding`."""
    if encoding == "source":
        return scheme.value_to_index
    identity_mapping: dict[MaskValue, int] = {index: index for index in (*range(len(scheme.classes)), IGNORE)}
    if not _is_renumbered(scheme):
        return scheme.value_to_index | identity_mapping
    return {key: index for key, index in scheme.value_to_index.items() if isinstance(key, str)} | identity_mapping


def _is_renumbered(scheme: Scheme) -> bool:
    """Return True if an integer denotes one class of `scheme` as an index and another as a source value."""
    return any(scheme.value_to_index.get(index, index) != index for index in range(len(scheme.classes)))


def _get_transparent_class(scheme: Scheme, encoding: MaskEncoding) -> int:
    """Return the class index of transparent pixels: the first of two classes, the black one, or the background."""
    if len(scheme.classes) == 2 and scheme.value_to_index.get(0) != IGNORE:
        return scheme.value_to_index.get(_BLACK if encoding != "binary" else 0, scheme.value_to_index.get(0, 0))
    names = [name.casefold() for name in scheme.names]
    return scheme.value_to_index.get(_BLACK, names.index("background") if "background" in names else IGNORE)


def _format_hex_colour(colour: Array) -> str:
    return "#" + colour.tobytes().hex().upper()


def resolve_grey_value(value: int, value_to_index: ValueMapping) -> MaskValue:
    """Return the grey level `value`, or its hex colour if only the colour is a key of `value_to_index`."""
    colour = "#" + f"{value:02X}" * 3
    return colour if value not in value_to_index and colour in value_to_index else value


def get_mask_values(mask_file: MaskFile, value_to_index: ValueMapping, scheme: Scheme) -> list[MaskValue]:
    """Return the integer or colour by which each unique value of `mask_file` is looked up in `value_to_index`."""
    colours: list[MaskValue] = [_format_hex_colour(colour) for colour in mask_file.colours]
    if mask_file.integer_values is None:
        is_all_grey = not np.ptp(mask_file.colours, axis=1).any()
        if is_all_grey and not all(colour in value_to_index for colour in colours):
            return [resolve_grey_value(int(colour[0]), value_to_index) for colour in mask_file.colours]
        return colours
    if (
        mask_file.palette is not None
        and not has_scheme_palette(mask_file, scheme)
        and _is_colour_coded(mask_file.palette, mask_file.integer_values, value_to_index)
    ):
        return colours
    return [resolve_grey_value(value, value_to_index) for value in mask_file.integer_values]


def _is_colour_coded(palette: Array, used_indices: list[int], value_to_index: ValueMapping) -> bool:
    """Return True if the colours of `palette` identify the classes, and False if its `used_indices` do."""
    if not used_indices:
        return False
    if max(used_indices) >= len(palette) or all((palette[index] == index).all() for index in used_indices if index):
        # Entry 0 is black in most palettes of either type, so it is inconclusive: check the other entries.
        non_black_colours = {_format_hex_colour(colour) for colour in palette} - {_BLACK}
        if used_indices != [0] or (
            _format_hex_colour(palette[0]) == _BLACK and not non_black_colours <= value_to_index.keys()
        ):
            return False
    colours = {index: _format_hex_colour(palette[index]) for index in used_indices}
    if all(colour in value_to_index for colour in colours.values()):
        return True
    return any(
        colour != _BLACK and colour in value_to_index and value_to_index[colour] != value_to_index.get(index)
        for index, colour in colours.items()
    )


def _snap_colour(key: MaskValue, value_to_index: ValueMapping) -> MaskValue:
    """Replace an unknown colour `key` by the only colour of `value_to_index` within the tolerance, if any."""
    if key in value_to_index or not isinstance(key, str):
        return key
    channels = bytes.fromhex(key[1:])
    matches = [
        class_colour
        for class_colour in value_to_index
        if isinstance(class_colour, str)
        and all(abs(a - b) <= _COLOUR_TOLERANCE for a, b in zip(channels, bytes.fromhex(class_colour[1:]), strict=True))
    ]
    # Near black, a grey is more likely a class value that is stored as RGB.
    return matches[0] if len(matches) == 1 and not (len(set(channels)) == 1 and matches[0] == _BLACK) else key


def _create_unknown_values_error(
    mask_file: MaskFile, unknown_indices: list[int], keys: list[MaskValue], scheme: Scheme, path: Path
) -> InputError:
    value_list = format_truncated_list([keys[index] for index in unknown_indices], 6)
    region = mask_file.remap_values(np.isin(np.arange(len(keys)), unknown_indices).astype(np.uint8))
    # Smooth resizing leaves many blended values in thin lines between the classes. A class fills an area.
    is_thin = region.mean() < 0.5 and cv2.erode(region, np.ones((9, 9), np.uint8)).sum() <= 0.1 * region.sum()
    if path.suffix.lower() in (".jpg", ".jpeg"):
        remedy = "JPEG compression changes class values, so export the masks as PNG."
    elif is_thin and len(unknown_indices) > len(keys) - len(unknown_indices) > 1:
        remedy = (
            "They lie along the borders of classes, so the mask was resized smoothly. Resize it by nearest neighbour."
        )
    else:
        remedy = "Correct the mask, or add them to a class or to 'ignore' in a scheme file."
    return InputError(f"unknown mask values for the scheme {scheme.name}: {value_list}. {remedy}")


def write_mask(path: Path, mask: Mask, scheme: Scheme) -> None:
    """Write the class indices `mask` to `path` atomically, with the colours of `scheme` as the palette."""
    image = Image.fromarray(mask)
    image.putpalette(scheme.palette.tobytes())
    with write_file_atomically(path) as temporary_path:
        # Masks are long runs, which run-length coding packs many times faster than a search for matches.
        image.save(temporary_path, compress_level=1, compress_type=zlib.Z_RLE)
