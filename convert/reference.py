"""Runs a checkpoint in transformers at float32. Its processor does all tokenization, resizing and video layout."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from jev_gguf.offline.fidelity.corpus import Body

COMPUTED_BY = f"transformers {transformers.__version__}, float32"


def _decode_image(data_url: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))).convert("RGB")


class ReferenceModel:
    def __init__(self, directory: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(directory)
        has_vision = hasattr(config, "vision_config")
        model_class = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        self._model = model_class.from_pretrained(directory, dtype=torch.float32).eval()
        processor_class = transformers.AutoProcessor if has_vision else transformers.AutoTokenizer
        self._processor = processor_class.from_pretrained(directory)
        self.tokenizer = self._processor.tokenizer if has_vision else self._processor
        self.modalities = ["text", "image", "video"] if has_vision else ["text"]
        self.placeholders = {
            modality: str(getattr(self._processor, f"{modality}_token", "")) for modality in ("image", "video")
        }
        self._video_options = {"do_sample_frames": False}
        if config.model_type != "gemma4":
            self._video_options["cap_pixels_per_frame"] = True  # as in OneJev's reference server
        if config.model_type in ("idefics3", "smolvlm"):
            # jev-gguf passes a video to these models as separate images, which has no reference implementation.
            self.modalities.remove("video")
            # Resize each image to a single tile, as the converted vision projector (mmproj) does.
            self._processor.image_processor.size = self._processor.image_processor.max_image_size

    def build_inputs(self, prompt: str, media: Sequence[Body]) -> Any:
        options: dict[str, Any] = {}
        if images := [_decode_image(item["data"]) for item in media if item["type"] == "image"]:
            options["images"] = images
        if videos := [item for item in media if item["type"] == "video"]:
            options["videos"] = [[_decode_image(frame) for frame in video["frames"]] for video in videos]
            options["video_metadata"] = [
                {"fps": video["fps"], "total_num_frames": len(frames), "frames_indices": list(range(len(frames)))}
                for video, frames in zip(videos, options["videos"], strict=True)
            ]
            options |= self._video_options
        encode = self._processor if media else self.tokenizer
        return encode(text=[prompt], add_special_tokens=False, return_tensors="pt", **options)

    def compute_probabilities(self, prompt: str, media: Sequence[Body], label_token_ids: list[int]) -> list[float]:
        """Return the softmax of the label logits after the complete prompt, computed without a KV cache."""
        with torch.inference_mode():
            inputs = dict(self.build_inputs(prompt, media))
            # Gemma 4's forward() does not pass `num_frames_per_video` to its vision encoder, so encode the media here.
            if "num_frames_per_video" in inputs:
                names = ("pixel_values_videos", "video_position_ids", "num_frames_per_video")
                video = self._model.model.get_video_features(*map(inputs.pop, names), return_dict=True)
                inputs["mm_encoder_outputs"] = {"video": video}
                if "pixel_values" in inputs:
                    images = inputs.pop("pixel_values"), inputs.pop("image_position_ids")
                    inputs["mm_encoder_outputs"]["image"] = self._model.get_image_features(*images, return_dict=True)
            logits = self._model(**inputs, logits_to_keep=1, use_cache=False).logits[0, -1]
        return [round(value, 6) for value in logits[label_token_ids].double().softmax(0).tolist()]
