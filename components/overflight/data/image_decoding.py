"""Image decoding and encoding with Pillow, including the EXIF orientation."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from overflight.core.arrays import Array, ImageArray
from overflight.core.errors import InputError
from overflight.core.files import write_file_atomically
from overflight.ops.resize import compute_downscaled_shape

MAX_PIXELS = 170_000_000
"""The in-memory limit, which admits the frames of 150-megapixel survey cameras."""
PILLOW_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".webp"})
"""The formats that are read without GDAL."""
_JPEG_CORRUPTION_PATTERN = re.compile(
    r"premature end|bad Huffman|bad arithmetic|instead of RST|\d{3,} extraneous bytes", re.I
)
"""libjpeg's warnings that indicate lost pixels. Some cameras write a few extraneous bytes in a valid file."""
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)

# Pillow starts to warn well below `MAX_PIXELS`.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class ImageTooLargeError(InputError):
    """An image exceeds `MAX_PIXELS`, and is not read into memory."""

    def __init__(self) -> None:
        super().__init__(f"the image is larger than {MAX_PIXELS // 10**6} megapixels. Tile it, or georeference it.")


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path` with Pillow. A decoding error in the context becomes an `InputError` that omits `path`."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ImageTooLargeError
            yield image
    except Image.DecompressionBombError:
        raise ImageTooLargeError from None
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError("the file is missing. Restore it.") from None
    except (OSError, SyntaxError, ValueError) as error:
        reason = "not a supported image format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"the file is unreadable ({reason}). Replace or remove it.") from error


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return True if `image`, which must not be decoded yet, has more than 8 bits per band."""
    # Pillow silently drops the low byte of 16-bit colour. Only its tile descriptors show the true depth.
    return image.mode[0] in "IF" or any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def decode_rgb(path: Path, max_side: int | None = None) -> tuple[ImageArray, Array | None, tuple[int, int]]:
    """Decode the 8-bit image at `path`, applying its EXIF orientation.

    A JPEG is decoded at the smallest scale that provides `max_side` pixels on its longer side.

    Returns:
        The pixels, (height, width, 3) uint8; the mask of non-transparent pixels, (height, width) bool, or None for a
            format without transparency; and the file's full (height, width) after orientation.
    """
    with open_image(path) as image:
        shape = image.height, image.width
        image.draft(None, compute_downscaled_shape(shape, max_side)[::-1])
        is_downscaled = shape != (image.height, image.width)
        pixels = (
            _decode_jpeg_strictly(path, image) if image.format in ("JPEG", "MPO") and image.mode != "CMYK" else None
        )
        if pixels is None:
            pixels = np.asarray(image.convert("RGB"))
        opaque = np.asarray(image.convert("RGBA"))[..., 3] > 0 if image.has_transparency_data else None
        # Pillow rotates a TIFF as it decodes it, and then removes the tag.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    pixels = apply_exif_orientation(pixels, orientation)
    if not is_downscaled:
        shape = pixels.shape[0], pixels.shape[1]
    elif orientation in _TRANSPOSED_ORIENTATIONS:
        shape = shape[1], shape[0]
    return pixels, None if opaque is None else apply_exif_orientation(opaque, orientation), shape


def _decode_jpeg_strictly(path: Path, image: Image.Image) -> ImageArray | None:
    """Decode `path` at the size of `image`, raising on the corruption warnings that Pillow suppresses.

    Return None after a harmless warning, or if the decoded size differs.
    """
    try:
        pixels: ImageArray = simplejpeg.decode_jpeg(path.read_bytes(), min_height=image.height, min_width=image.width)
    except ValueError as error:
        if _JPEG_CORRUPTION_PATTERN.search(str(error)):
            raise
        return None
    return pixels if pixels.shape[:2] == (image.height, image.width) else None


def read_exif_orientation(path: Path) -> int:
    """Return the EXIF orientation, from 1 to 8, of the file at `path`. GDAL does not apply it."""
    with suppress(UnidentifiedImageError, Image.DecompressionBombError), Image.open(path) as image:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def read_oriented_shape(path: Path) -> tuple[int, int]:
    """Return the (height, width) of the image at `path` after EXIF orientation, without decoding its pixels."""
    with open_image(path) as image:
        # Pillow reports the size of a TIFF with the orientation already applied.
        is_transposed = (
            image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        )
        return (image.width, image.height) if is_transposed else (image.height, image.width)


def apply_exif_orientation(pixels: Array, orientation: int) -> Array:
    """Rotate and flip `pixels`, whose first axes are rows and columns, for the EXIF `orientation`."""
    transposed = pixels.swapaxes(0, 1) if orientation in _TRANSPOSED_ORIENTATIONS else pixels
    return np.ascontiguousarray(np.flip(transposed, _FLIPPED_AXES.get(orientation, ())))


def format_image_size(shape: tuple[int, ...]) -> str:
    """Format the array `shape` as "WIDTH×HEIGHT"."""
    return f"{shape[1]}×{shape[0]}"


def encode_image(pixels: ImageArray, suffix: str = ".jpg") -> bytes:
    """Encode `pixels`, (height, width, 3) uint8, as PNG if `suffix` is ".png", and otherwise as JPEG."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG" if suffix.lower() == ".png" else "JPEG", quality=80, compress_level=1)
    return buffer.getvalue()


def write_image(path: Path, pixels: ImageArray) -> None:
    """Write `pixels`, (height, width, 3) uint8, to `path` atomically, in the format of its suffix."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_image(pixels, path.suffix))


def encode_data_url(pixels: ImageArray) -> str:
    """Encode `pixels`, (height, width, 3) uint8, as a JPEG data URL for a self-contained HTML page."""
    return "data:image/jpeg;base64," + base64.b64encode(encode_image(pixels)).decode()
