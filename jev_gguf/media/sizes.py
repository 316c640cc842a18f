"""Compute an image's model input size by Qwen3.5's or Gemma 4's rules, as `transformers` implements them.

The order of the floating-point operations matters: an equivalent formula can round one patch lower.
"""

import math
from dataclasses import dataclass

from jev_gguf.gguf_header import Header

type Size = tuple[int, int]  # width, height
MAX_FRAME_TOKENS = 768  # Qwen's limit per video frame


@dataclass(frozen=True)
class PixelLimits:
    """A Qwen checkpoint's limits on pixel count. The video limits apply to the sum over all frames."""

    image_min: int = 65_536
    image_max: int = 16_777_216
    video_min: int = 4_096
    video_max: int = 25_165_824
    token_side: int = 32  # the side, in pixels, of the square that one image token covers


@dataclass(frozen=True)
class ImageTokenLimits:
    """Gemma 4's token limits per image and per video frame. An image or frame is scaled up or down to its limit."""

    image_tokens: int
    frame_tokens: int
    token_side: int  # the side, in pixels, of the square that one image token covers

    @classmethod
    def from_headers(cls, model: Header, projector: Header) -> ImageTokenLimits | None:
        """Return a Gemma 4 model's limits, or None for any other model.

        llama.cpp's converter writes no `jev.*.tokens` keys, so the defaults are Gemma 4's published limits.
        """
        if get_projector_type(projector) not in ("gemma4v", "gemma4uv"):
            return None
        token_side = projector.get("vision.patch_size", 16) * projector.get("vision.projector.scale_factor", 3)
        return cls(model.fields.get("jev.image.tokens", 280), model.fields.get("jev.video.tokens", 70), token_side)

    def get_max_tokens(self, max_tokens: int) -> int:
        return min(max(self.image_tokens, self.frame_tokens), max_tokens)


def get_projector_type(projector: Header) -> str | None:
    projector_type: str | None = projector.get("projector_type") or projector.get("vision.projector_type")
    return projector_type


def scale_to_token_limit(size: Size, max_tokens: int, token_side: int) -> Size:
    """Return the largest size within `max_tokens` at about the same aspect ratio, with at least one row or column."""
    scale = math.sqrt(max_tokens * token_side**2 / (size[0] * size[1]))
    column_count, row_count = (math.floor(scale * side / token_side) for side in size)
    if not column_count or not row_count:
        token_count = min(max(size) // min(size), max_tokens)
        column_count, row_count = (token_count, 1) if size[0] > size[1] else (1, token_count)
    return column_count * token_side, row_count * token_side


def compute_image_size(size: Size, pixel_limits: PixelLimits, max_tokens: int | None = None) -> Size:
    max_pixels = pixel_limits.image_max
    if max_tokens is not None:
        max_pixels = min(max_pixels, max_tokens * pixel_limits.token_side**2)
    return _smart_resize(size, pixel_limits.token_side, min(pixel_limits.image_min, max_pixels), max_pixels)


def compute_frame_size(size: Size, frame_count: int, pixel_limits: PixelLimits, max_tokens: int | None = None) -> Size:
    token_side = pixel_limits.token_side
    max_frame_pixels = max(
        min(MAX_FRAME_TOKENS * token_side**2, pixel_limits.video_max // frame_count), int(pixel_limits.video_min * 1.05)
    )
    if min(size) < token_side:
        scale = token_side / min(size)
        size = int(size[0] * scale), int(size[1] * scale)
    max_pixels, padded_frame_count = frame_count * max_frame_pixels, 2 * round(frame_count / 2)
    width, height = _smart_resize(size, token_side, pixel_limits.video_min, max_pixels, frame_count, padded_frame_count)
    if max_tokens is not None and width * height > max_tokens * token_side**2:
        return _smart_resize(size, token_side, 0, max_tokens * token_side**2)
    return width, height


def compute_pair_times(times: list[float]) -> list[float]:
    """Return the mean time of each pair of frames. An odd last frame is paired with itself."""
    return [(times[i] + times[min(i + 1, len(times) - 1)]) / 2 for i in range(0, len(times), 2)]


def format_seconds_tag(seconds: float) -> str:
    return f"<{seconds:.1f} seconds>"


def format_minutes_seconds(seconds: float) -> str:
    return "{:02d}:{:02d}".format(*divmod(int(seconds), 60))


def _smart_resize(
    size: Size, token_side: int, min_pixels: int, max_pixels: int, frame_count: int = 1, padded_frame_count: int = 1
) -> Size:
    """Qwen's `smart_resize`: round each side to a multiple of `token_side`, within the limits on total pixels."""
    width, height = (round(side / token_side) * token_side for side in size)
    total_pixels = frame_count * size[0] * size[1]
    if padded_frame_count * width * height > max_pixels:
        downscale = math.sqrt(total_pixels / max_pixels)
        width, height = (math.floor(side / downscale / token_side) * token_side for side in size)
    elif padded_frame_count * width * height < min_pixels:
        upscale = math.sqrt(min_pixels / total_pixels)
        width, height = (math.ceil(side * upscale / token_side) * token_side for side in size)
    return max(token_side, width), max(token_side, height)
