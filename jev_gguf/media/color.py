"""Convert from a file's color space to sRGB, which models assume for every image."""

import functools
import io
import re

import numpy as np
from PIL import Image, ImageCms, ImageFilter

# Color primaries and transfer functions are identified by their ITU-T H.273 codes, as in video, PNG, AVIF and HEIC.
_PQ, _HLG = 16, 18  # the HDR transfer functions
_TO_BT709 = {  # primaries code -> the matrix from its linear RGB to BT.709, whose primaries sRGB shares
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # BT.2020
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}
_WHITE_NITS = 203  # HDR reference white, from ITU-R BT.2408
_KNEE = 0.8  # tone mapping compresses linear values above this into [_KNEE, 1), to preserve highlight detail
_LUT_SIZE = 52  # a step of 5 in 8 bits
_CICP_PATTERNS = {"PNG": re.compile(rb"\x04cICP(.)(.)", re.S), "AVIF": re.compile(rb"colrnclx\0(.)\0(.)", re.S)}
_CICP_PATTERNS["HEIF"] = _CICP_PATTERNS["AVIF"]
_PROFILE_MODES = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}  # ICC color space -> Pillow mode


def build_lut_from_tags(data: bytes, format: str | None) -> ImageFilter.Color3DLUT | None:
    """Return the lookup table for an image whose header has CICP (H.273) color codes, which Pillow ignores."""
    match = _CICP_PATTERNS[format].search(data, 0, 2**16) if format in _CICP_PATTERNS else None
    if match is None:
        return None
    return build_lut(primaries=match[1][0], transfer=match[2][0])


@functools.lru_cache(8)
def build_lut(primaries: int, transfer: int) -> ImageFilter.Color3DLUT | None:
    """Return a lookup table to sRGB, or None if no conversion is needed.

    FFmpeg's scaler can also convert colors, but takes 3 s to build its table.
    """
    if primaries not in _TO_BT709 and transfer not in (_PQ, _HLG):
        return None
    signal = np.indices((_LUT_SIZE,) * 3).reshape(3, -1).T[:, ::-1] / (_LUT_SIZE - 1)  # red changes fastest
    color_matrix = _TO_BT709.get(primaries, np.eye(3))
    linear_light = (_compute_linear_light(signal, transfer) @ np.transpose(color_matrix)).clip(1e-9)
    if transfer in (_PQ, _HLG):
        peak = linear_light.max(axis=1, keepdims=True)
        excess = (peak - _KNEE).clip(0) / (1 - _KNEE)
        linear_light *= (np.minimum(peak, _KNEE) + (1 - _KNEE) * excess / (1 + excess)) / peak
    srgb = np.where(linear_light <= 0.0031308, 12.92 * linear_light, 1.055 * linear_light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_LUT_SIZE, srgb.clip(0, 1).astype(np.float32).ravel())


def _compute_linear_light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return the linear display light for `signal`, with white at 1. The HDR curves follow ITU-R BT.2100."""
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    elif transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * (scene @ [[0.2627], [0.6780], [0.0593]]) ** 0.2 * scene
    else:
        nits = _WHITE_NITS * np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(nits / _WHITE_NITS)


def build_icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return a transform from the ICC `profile` to sRGB.

    Return None if `profile` is equivalent to sRGB, does not match `mode`, or is invalid (image viewers ignore it too).
    """
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _PROFILE_MODES.get(source.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    test_image = Image.fromarray((np.indices((6, 6, 6), np.uint8).reshape(3, -1).T * 51)[None]).convert(mode)
    max_difference = np.abs(np.asarray(transform.apply(test_image), int) - np.asarray(test_image.convert("RGB"))).max()
    return transform if max_difference > 2 else None
