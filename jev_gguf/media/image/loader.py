"""Decode an image as a viewer displays it: EXIF-oriented, opaque, 8-bit sRGB with square pixels."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from jev_gguf.errors import MediaError, RequestError
from jev_gguf.media import color
from jev_gguf.media.image import jpeg, tiff
from jev_gguf.media.sizes import Size
from jev_gguf.schema import limits

pillow_heif.register_heif_opener()

# An allowlist, because some of Pillow's other plugins run external programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_PNG_EXIF_MARKERS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp", b"Xtexif")
_LARGE_IMAGE_PIXELS = 2**24
_LARGE_IMAGE_LOCK = threading.Lock()  # decoding a large image takes up to 1 GB


class LazyImage:
    """An image whose size is read and validated before its pixels are decoded. Call `decode_resized` at most once."""

    def __init__(self, content: bytes | Image.Image, param: str, page: int = 0) -> None:
        self.param = param  # the request field that error messages refer to
        self._data = content if isinstance(content, bytes) else None
        with self._translate_errors():
            self._image = image = _open_image(content) if isinstance(content, bytes) else content
            if page:
                image.seek(page)
            validate_size(image.size, param)
            is_transposed = _read_orientation(image, self._data) in _TRANSPOSED_ORIENTATIONS
            scale_x, scale_y = _compute_pixel_scale(image)
        if is_transposed:
            scale_x, scale_y = scale_y, scale_x
        # Pillow applies a TIFF's orientation itself, and reports the rotated size.
        width, height = image.size[::-1] if is_transposed and image.format != "TIFF" else image.size
        self.size: Size = round(width * scale_x), round(height * scale_y)
        validate_size(self.size, param)

    def find_pages(self) -> tiff.PageScanResult:
        """Return the pages of a TIFF file. Any other format, or a Pillow image passed as `content`, has one page."""
        if self._data is None or self._image.format != "TIFF":
            return tiff.PageScanResult([0])
        pages = tiff.find_pages(self._data, limits.MAX_MEDIA)
        if pages.is_over_limit:
            raise MediaError(f"has more than {limits.MAX_MEDIA} pages; split it", self.param)
        return pages

    def is_animation(self) -> bool:
        """Whether the file is animated. TIFF pages do not count, nor do an MPO JPEG's preview and gain map."""
        with self._translate_errors():
            if self._data is None or self._image.format in ("MPO", "TIFF"):
                return False
            return getattr(self._image, "is_animated", False)

    def decode_resized(self, target_sizes: list[Size], resample: Image.Resampling) -> np.ndarray:
        """Decode the image, resize it to each of `target_sizes` in turn, and return its sRGB pixels."""
        is_large = self._image.width * self._image.height > _LARGE_IMAGE_PIXELS
        lut = color.build_lut_from_tags(self._data or b"", self._image.format)
        profile = None if lut else self._image.info.get("icc_profile")
        with _LARGE_IMAGE_LOCK if is_large else nullcontext(), self._translate_errors():
            image = self._decode(2 * max(target_sizes[0]) if is_large else None)
            if _read_orientation(image, self._data) not in (None, 1):
                image = ImageOps.exif_transpose(image)
            mode = _get_profile_mode(image)
            transform = color.build_icc_transform(profile, mode) if profile else None
            image = _convert_to_opaque(image, mode if transform else "RGB")
            for size in target_sizes:
                # Resize horizontally first, to match transformers. Pillow 13 may resize vertically first, which clamps
                # the intermediate pixel values differently.
                image = image.resize((size[0], image.height), resample).resize(size, resample)
        # Convert colors last, when the pixel count is smallest.
        if transform:
            return np.asarray(transform.apply(image))
        return np.asarray(image.filter(lut) if lut else image)

    def _decode(self, min_side: int | None) -> Image.Image:
        image = self._image
        del self._image  # so that its pixels are freed as soon as they are copied
        if self._data is None:
            image.load()
            return image
        try:
            return _load_pixels(image, min_side)
        except OSError:
            repaired = jpeg.add_end_marker(self._data) if image.format in ("JPEG", "MPO") else None
            if repaired is None:
                raise
        return _load_pixels(_open_image(repaired), min_side)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RequestError:
            raise
        except Image.DecompressionBombError:
            raise MediaError(f"has more than {limits.MAX_PIXELS} pixels; scale it down", self.param) from None
        except UnidentifiedImageError:
            raise MediaError(f"is not an image in a known format ({', '.join(FORMATS)})", self.param) from None
        except Exception as error:  # Pillow's decoders raise many exception types on corrupt files
            message = f"is a corrupt or incomplete image ({error}); send the complete file"
            raise MediaError(message, self.param) from None


def validate_size(size: Size, param: str) -> None:
    width, height = size
    if width * height > limits.MAX_PIXELS:
        raise MediaError(f"is {width}x{height}, over the limit of {limits.MAX_PIXELS} pixels; scale it down", param)
    if not min(size) or max(size) > limits.MAX_ASPECT_RATIO * min(size):
        raise MediaError(
            f"is {width}x{height}, over the aspect ratio limit of {limits.MAX_ASPECT_RATIO}:1; crop it", param
        )


def _read_orientation(image: Image.Image, data: bytes | None) -> object:
    try:
        # Without this check, Pillow decodes the entire PNG to look for EXIF data after the pixels.
        if image.format == "PNG" and data and not any(marker in data for marker in _PNG_EXIF_MARKERS):
            return None
        return image.getexif().get(ExifTags.Base.Orientation)
    except SyntaxError, ValueError:
        return None  # viewers ignore invalid EXIF data


def _open_image(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=FORMATS)


def _load_pixels(image: Image.Image, min_side: int | None) -> Image.Image:
    if min_side and image.format in ("JPEG", "MPO"):
        image.draft(None, (min_side, min_side))  # a JPEG can be decoded at a fraction of its size
    image.load()
    return image


def _compute_pixel_scale(image: Image.Image) -> tuple[float, float]:
    """Return the x and y scale factors that make the stored pixels square, as a 204x98 dpi fax requires."""
    # A unitless pixel aspect ratio is ignored: FFmpeg writes the inverse of what the standards specify.
    dpi_x, dpi_y = map(float, image.info.get("dpi") or image.info.get("resolution") or (1, 1))
    # A ratio that no fax machine or scanner produces is a metadata error, which viewers ignore.
    min_ratio = 1.02 if image.format == "TIFF" else 1.4
    if not (dpi_x > 0 and dpi_y > 0 and min_ratio < max(dpi_x, dpi_y) / min(dpi_x, dpi_y) < 4.5):
        return 1, 1
    return max(1, dpi_y / dpi_x), max(1, dpi_x / dpi_y)


def _get_profile_mode(image: Image.Image) -> str:
    """Return the Pillow mode that the image's ICC profile applies to."""
    if image.mode == "CMYK":
        return "CMYK"
    return "L" if image.mode.startswith(("L", "I")) else "RGB"


def _convert_to_opaque(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.array(image, dtype=np.float32), copy=False)
        # 32-bit images declare no value range, so it is inferred from their values.
        range_maxima = () if image.mode.startswith("I;16") else (1, 255)
        white_level = min((max_value for max_value in range_maxima if values.max() <= max_value), default=65535)
        values *= 255 / white_level
        image = Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == mode else image.convert(mode)
