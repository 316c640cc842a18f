"""A request's video, as a file or a list of frames. Frame times and sizes are available before decoding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from PIL import Image

from jev_gguf.errors import MediaError
from jev_gguf.media.image.loader import LazyImage
from jev_gguf.media.sizes import Size
from jev_gguf.media.sources import MediaReader
from jev_gguf.schema.request import FrameList, VideoFile


@dataclass(frozen=True)
class VideoInput:
    param: str
    is_file: bool
    times: list[float]
    sizes: list[tuple[str, Size]]  # for each frame: the request field that errors refer to, and the frame size
    iter_images: Callable[[], Iterator[LazyImage]]
    warnings: Sequence[str] = ()

    @classmethod
    def from_request(
        cls, item: FrameList | VideoFile, reader: MediaReader, check_cancelled: Callable[[], None]
    ) -> VideoInput:
        """Read the frame times and sizes of `item`. `check_cancelled` is called before each frame is opened."""

        def open_image(content: bytes | Image.Image, param: str) -> LazyImage:
            check_cancelled()
            return LazyImage(content, param)

        if isinstance(item, FrameList):
            sources = item.sources

            def iter_frame_list() -> Iterator[LazyImage]:
                return (open_image(reader.read(source), source.param) for source in sources)

            sizes, warnings = [], []
            for frame in iter_frame_list():
                sizes.append((frame.param, frame.size))
                if frame.is_animation() or len(frame.find_pages().indexes) > 1:
                    warnings.append(f"{frame.param} contains several images, and only the first was read.")
            times = [index / item.fps for index in range(len(sources))]
            return cls(item.param, False, times, sizes, iter_frame_list, warnings)

        from jev_gguf.media.video.sampler import FrameSampler  # PyAV is slow to import

        param, content = item.source.param, reader.locate(item.source)
        if isinstance(content, Image.Image):
            raise MediaError('is an image; send a video file or a list of "frames"', param)
        sampler = FrameSampler(content, item.sampling, param)

        def iter_decoded_frames() -> Iterator[LazyImage]:
            return (open_image(frame, param) for frame in sampler.iter_frames())

        return cls(param, True, sampler.times, [(param, sampler.size)] * len(sampler.times), iter_decoded_frames)
