"""Convert a request's images and videos into prompt parts."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from PIL import Image

from jev_gguf.engine.fairness import Priority
from jev_gguf.engine.prompt import PromptPart
from jev_gguf.errors import MediaError, RequestError
from jev_gguf.gguf_header import Header
from jev_gguf.llama.vision import VisionProcessor
from jev_gguf.llama.vision_encoder import Pixels
from jev_gguf.media import sizes
from jev_gguf.media.image.loader import LazyImage
from jev_gguf.media.sizes import ImageTokenLimits, PixelLimits, Size
from jev_gguf.media.sources import MediaAllowlist, MediaReader
from jev_gguf.media.video.input import VideoInput
from jev_gguf.schema import limits
from jev_gguf.schema.request import ImageInput, Media, MediaSource

MAX_SIDE = 4096  # pixels, for an image passed to a projector that does its own resizing
type DecodeStep = Callable[[], list[PromptPart]]


@dataclass(frozen=True)
class VisionConfig:
    """A model's image resizing rules. If no field is set, llama.cpp's multimodal library (mtmd) applies its own."""

    pixel_limits: PixelLimits | None = None  # Qwen's rules; video is encoded as pairs of frames
    square_side: int | None = None  # SmolVLM without tiling: every image is resized to one square with this side
    token_limits: ImageTokenLimits | None = None  # Gemma 4's rules

    @classmethod
    def from_headers(cls, model: Header, projector: Header) -> VisionConfig:
        fields, projector_type = projector.fields, sizes.get_projector_type(projector)
        if token_limits := ImageTokenLimits.from_headers(model, projector):
            return cls(token_limits=token_limits)
        if projector_type == "qwen3vl_merger":
            declared_limits = {}
            for media_type, bound in itertools.product(("image", "video"), ("min", "max")):
                key = f"jev.{media_type}.{bound}_pixels"
                if key in model.fields:
                    declared_limits[f"{media_type}_{bound}"] = model.fields[key]
            token_side = 2 * fields.get("clip.vision.patch_size", 16)
            return cls(pixel_limits=PixelLimits(**declared_limits, token_side=token_side))
        image_size = fields.get("clip.vision.image_size")
        is_single_tile = projector_type == "idefics3" and fields.get("clip.vision.preproc_image_size") == image_size
        return cls(square_side=image_size if is_single_tile else None)


@dataclass
class MediaPlan:
    """The token and memory cost of a request's media, computed without decoding, and the steps that decode them."""

    priority: Priority = field(default_factory=lambda: Priority(time.monotonic_ns(), 0))
    steps: list[list[DecodeStep]] = field(default_factory=list)  # for each image or video of the request
    scaled_images: list[dict[str, Any]] = field(default_factory=list)  # images downscaled below the model's input size
    media_details: list[dict[str, Any]] = field(default_factory=list)  # page counts or frame times of multi-frame files
    warnings: list[str] = field(default_factory=list)
    item_tokens: list[int] = field(default_factory=list)  # a lower bound on the token count of each image or video
    num_tokens: int = 0
    decoded_pixels: int = 0
    retained_bytes: int = 0  # resized pixels and embeddings, retained until the request completes


class MediaProcessor:
    def __init__(
        self,
        vision: VisionProcessor,
        config: VisionConfig,
        allowlist: MediaAllowlist,
        *,
        max_image_tokens: int,
        max_tokens: int,
    ) -> None:
        self._vision = vision
        self._config = config
        self._allowlist = allowlist
        self.max_image_tokens = max_image_tokens
        self._max_tokens = max_tokens

    def plan(self, media: Sequence[Media], check_cancelled: Callable[[], None]) -> MediaPlan:
        """Build the plan for `media` without decoding pixels. `check_cancelled`, called between images, may raise."""
        plan, reader = MediaPlan(), MediaReader(self._allowlist)
        for item in media:
            check_cancelled()
            if isinstance(item, ImageInput):
                plan.steps.append(self._plan_image(item.source, reader, plan))
            else:
                plan.steps.append([self._plan_video(VideoInput.from_request(item, reader, check_cancelled), plan)])
            plan.item_tokens.append(plan.num_tokens - sum(plan.item_tokens))
        return plan

    def build_prompt_parts(self, media: Sequence[Media]) -> list[list[PromptPart]]:
        """Plan and decode `media` in one call. The caller cannot reserve `MediaPlan.retained_bytes` in between."""
        return [[part for step in steps for part in step()] for steps in self.plan(media, lambda: None).steps]

    def get_max_image_size(self) -> Size:
        """Return the image size for which the vision encoder needs the most memory."""
        if pixel_limits := self._config.pixel_limits:
            token_side = pixel_limits.token_side
            num_tokens = min(self.max_image_tokens, self._max_tokens, pixel_limits.image_max // token_side**2)
            column_count = math.ceil(math.sqrt(num_tokens))
            row_count = math.ceil(num_tokens / column_count)
            return column_count * token_side, row_count * token_side
        if token_limits := self._config.token_limits:
            return token_limits.get_max_tokens(self.max_image_tokens) * token_limits.token_side, token_limits.token_side
        if side := self._config.square_side:
            return side, side
        return self._shrink_to_token_limit((MAX_SIDE, MAX_SIDE))

    def _plan_image(self, source: MediaSource, reader: MediaReader, plan: MediaPlan) -> list[DecodeStep]:
        content, param = reader.read(source), source.param
        image = LazyImage(content, param)
        pages, is_damaged, *_ = image.find_pages()
        if is_damaged:
            plan.warnings.append(f"{param} is damaged or truncated after page {len(pages)}; later pages were not read.")
        if len(pages) > 1:
            plan.media_details.append({"param": param, "pages": len(pages)})
        elif image.is_animation():
            plan.media_details.append({"param": param, "times": [0.0]})
        for page in pages:
            size = LazyImage(content, param, page).size if page else image.size
            target_sizes, _, is_scaled = self._plan_resize(size)
            self._add_cost(plan, param, size, target_sizes[-1], chunk_count=1, frames_per_chunk=1, is_scaled=is_scaled)

        def decode_page(page: int) -> list[PromptPart]:
            return self._decode_image(LazyImage(reader.read(source), param, page), plan.priority)

        return [partial(decode_page, page) for page in pages]

    def _decode_image(self, image: LazyImage, priority: Priority, *, is_frame: bool = False) -> list[PromptPart]:
        target_sizes, resample, _ = self._plan_resize(image.size, is_frame=is_frame)
        return list(self._vision.build_prompt_parts([image.decode_resized(target_sizes, resample)], priority))

    def _plan_resize(self, size: Size, *, is_frame: bool = False) -> tuple[list[Size], Image.Resampling, bool]:
        """Return the successive target sizes, the resampling filter, and whether a limit forced extra downscaling."""
        if pixel_limits := self._config.pixel_limits:
            final_size = sizes.compute_image_size(size, pixel_limits, self.max_image_tokens)
            return [final_size], Image.Resampling.BICUBIC, final_size != sizes.compute_image_size(size, pixel_limits)
        if token_limits := self._config.token_limits:
            max_tokens = token_limits.frame_tokens if is_frame else token_limits.image_tokens
            token_side = token_limits.token_side
            model_size = sizes.scale_to_token_limit(size, max_tokens, token_side)
            final_size = sizes.scale_to_token_limit(size, min(max_tokens, self.max_image_tokens), token_side)
            return [final_size], Image.Resampling.BICUBIC, final_size != model_size
        if side := self._config.square_side:
            # As in transformers: fit the longer side and round the other to an even number, then resize to a square.
            width, height = (max(1, int(side * length / max(size))) for length in size)
            return [(width + width % 2, height + height % 2), (side, side)], Image.Resampling.LANCZOS, False
        final_size = self._shrink_to_token_limit(size)
        return [final_size], Image.Resampling.BICUBIC, final_size != size

    def _shrink_to_token_limit(self, size: Size) -> Size:
        """Scale `size` down in steps of 0.8 until its token count is at most `max_image_tokens`.

        If no step fits, as with a fixed-size vision encoder, the smallest step's token count is used as the limit.
        """
        scales = (min(1.0, MAX_SIDE / max(size)) * 0.8**step for step in range(12))
        candidate_sizes = [(max(1, round(size[0] * scale)), max(1, round(size[1] * scale))) for scale in scales]
        max_tokens = max(self.max_image_tokens, self._vision.count_tokens(candidate_sizes[-1]))
        return next(candidate for candidate in candidate_sizes if self._vision.count_tokens(candidate) <= max_tokens)

    def _plan_video(self, video: VideoInput, plan: MediaPlan) -> DecodeStep:
        """Add the cost of `video` to `plan`. Return one step for all frames, so few video decoders are open at once."""
        frame_count = len(video.times)
        plan.warnings += video.warnings
        if video.is_file:
            plan.media_details.append({"param": video.param, "times": [round(seconds, 3) for seconds in video.times]})
        pixel_limits = self._config.pixel_limits
        if pixel_limits is None:
            for param, size in video.sizes:
                target_sizes, _, is_scaled = self._plan_resize(size, is_frame=True)
                self._add_cost(
                    plan, param, size, target_sizes[-1], chunk_count=1, frames_per_chunk=1, is_scaled=is_scaled
                )
            return partial(self._decode_as_images, video, plan.priority)
        first_param, first_size = video.sizes[0]
        for param, size in video.sizes:
            if size != first_size:
                message = "is {}x{} but the first frame is {}x{}; frames must share one size".format(*size, *first_size)
                raise MediaError(message, param)
        final_size = sizes.compute_frame_size(first_size, frame_count, pixel_limits, self.max_image_tokens)
        is_scaled = final_size != sizes.compute_frame_size(first_size, frame_count, pixel_limits)
        self._add_cost(
            plan,
            first_param,
            first_size,
            final_size,
            chunk_count=math.ceil(frame_count / 2),
            frames_per_chunk=2,
            is_scaled=is_scaled,
        )
        return partial(self._decode_as_frame_pairs, video, pixel_limits, plan.priority)

    def _decode_as_images(self, video: VideoInput, priority: Priority) -> list[PromptPart]:
        parts: list[PromptPart] = []
        for seconds, image in zip(video.times, video.iter_images(), strict=True):
            if self._config.token_limits:  # Gemma 4's processor writes timestamps as MM:SS
                parts.append(f"{' ' if parts else ''}{sizes.format_minutes_seconds(seconds)} ")
            else:
                parts.append(sizes.format_seconds_tag(seconds))
            parts += self._decode_image(image, priority, is_frame=True)
        return parts

    def _decode_as_frame_pairs(
        self, video: VideoInput, pixel_limits: PixelLimits, priority: Priority
    ) -> list[PromptPart]:
        def resize_frame(image: LazyImage) -> Pixels:
            size = sizes.compute_frame_size(image.size, len(video.times), pixel_limits, self.max_image_tokens)
            return image.decode_resized([size], Image.Resampling.BICUBIC)

        parts: list[PromptPart] = []
        frames = map(resize_frame, video.iter_images())
        for seconds in sizes.compute_pair_times(video.times):
            first_frame = next(frames)
            parts += [
                sizes.format_seconds_tag(seconds),
                *self._vision.build_prompt_parts([first_frame, next(frames, first_frame)], priority),
            ]
        return ["<|vision_start|>", *parts, "<|vision_end|>"]

    def _add_cost(
        self,
        plan: MediaPlan,
        param: str,
        source_size: Size,
        final_size: Size,
        *,
        chunk_count: int,
        frames_per_chunk: int,
        is_scaled: bool,
    ) -> None:
        """Add the cost of `chunk_count` vision encoder inputs to `plan`. Raise if it exceeds the request's limits."""
        num_tokens = chunk_count * self._vision.count_tokens(final_size, frames_per_chunk)
        plan.num_tokens += num_tokens
        plan.decoded_pixels += chunk_count * frames_per_chunk * source_size[0] * source_size[1]
        pixel_bytes = chunk_count * frames_per_chunk * final_size[0] * final_size[1] * 3
        embedding_bytes = num_tokens * self._vision.embedding_size * 4
        plan.retained_bytes += pixel_bytes + embedding_bytes
        if is_scaled:
            plan.scaled_images.append({"param": param, "from": list(source_size), "to": list(final_size)})
        if plan.num_tokens > self._max_tokens:
            message = (
                f"brings the media to {plan.num_tokens} tokens; the limit is {self._max_tokens}, so send less media"
            )
            raise RequestError(message, param=param, code="max_tokens_exceeded")
        if plan.decoded_pixels > limits.MAX_REQUEST_PIXELS:
            raise MediaError(f"brings the media to over {limits.MAX_REQUEST_PIXELS} pixels; scale them down", param)
