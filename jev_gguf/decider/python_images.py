"""Copies a caller's Pillow images, because a request may be processed after the caller has modified them."""

from dataclasses import replace

from PIL import Image

from jev_gguf.errors import MediaError
from jev_gguf.schema import limits
from jev_gguf.schema.request import FrameList, MediaSource, Request


def copy_request_images(request: Request) -> Request:
    """Return `request` with its Pillow images copied.

    The caller's generator may close an image, draw on it or seek to its next page as soon as it has yielded it.
    """
    media = [
        replace(item, sources=tuple(map(_copy_image, item.sources)))
        if isinstance(item, FrameList)
        else replace(item, source=_copy_image(item.source))
        for item in request.media
    ]
    return replace(request, media=tuple(media))


def _copy_image(source: MediaSource) -> MediaSource:
    image = source.content
    if not isinstance(image, Image.Image) or image.width * image.height > limits.MAX_PIXELS:
        return source  # an oversized image is rejected later, without being decoded
    try:
        copy = image.copy()
    except Exception as error:  # Pillow raises many exception types
        raise MediaError(f"is a corrupt or closed image ({error})", source.param) from None
    copy.format = image.format  # the format determines how the resolution metadata is read
    return replace(source, content=copy)
