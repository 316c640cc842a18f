"""Small videos whose frames encode their own timestamps."""

import functools
import io
from fractions import Fraction

import av
import numpy as np

SEEKABLE_CODECS = [("mp4", "libx264"), ("mp4", "mpeg4"), ("webm", "libvpx-vp9")]
NON_SEEKABLE_CODECS = [("avi", "mjpeg"), ("avi", "mpeg4"), ("avi", "libx264"), ("asf", "wmv2"), ("flv", "libx264")]
NON_SEEKABLE_CODECS += [("mpeg", "mpeg2video"), ("mpegts", "mpeg2video"), ("mpegts", "libx264")]


@functools.cache
def encode_video(container, codec, timestamps=range(50), rotation=0, flags=None, params=None):
    """Encode at 10 timestamps per second. The left half's gray level encodes the timestamp; the right half is black."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options={"movflags": flags} if flags else {}) as output:
        stream = output.add_stream(codec, rate=10, width=64, height=32)
        stream.codec_context.gop_size = 6
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if codec in ("mpeg4", "wmv2"):
            stream.codec_context.options = {"qmin": "1", "qmax": "1"}  # otherwise adjacent gray levels merge
        if params:
            stream.codec_context.options = {"x264-params": params}
        if rotation:
            stream.set_display_rotation(rotation)
        for timestamp in timestamps:
            pixels = np.zeros((32, 64, 3), np.uint8)
            pixels[:, :32] = 40 + 4 * (timestamp % 50)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, 10)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def read_frame_timestamp(frame):
    return round((np.asarray(frame.convert("L"))[:, :24].mean() - 40) / 4)
