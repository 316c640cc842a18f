"""Generate the corpus's images and video frames, so that the package contains no media files."""

import base64
import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

type Size = tuple[int, int]


def to_data_url(image: Image.Image) -> str:
    """Encode `image` as a PNG data URL. PNG is lossless, so every decoder produces the same pixels."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", optimize=True)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _create_canvas(size: Size, color: str = "white") -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", size, color)
    return image, ImageDraw.Draw(image)


def draw_page(
    size: Size, lines: Sequence[str], text_color: str = "black", background_color: str = "white"
) -> Image.Image:
    image, draw = _create_canvas(size, background_color)
    step = size[1] // (len(lines) + 1)
    font = ImageFont.load_default(min(step * 3 // 4, 3 * size[0] // (2 * max(map(len, lines)))))
    draw.fontmode = "1"
    for row, line in enumerate(lines):
        draw.text((size[0] // 16, step // 2 + row * step), line, fill=text_color, font=font)
    return image


def draw_discs(size: Size, colors: Sequence[str]) -> Image.Image:
    image, draw = _create_canvas(size)
    step = size[0] / len(colors)
    for index, color in enumerate(colors):
        draw.circle(((index + 0.5) * step, size[1] / 2), 0.35 * min(step, size[1]), fill=color)
    return image


def draw_bar_chart(size: Size, heights: Sequence[float]) -> Image.Image:
    """Draw a bar chart. `heights` are fractions of the image height."""
    image, draw = _create_canvas(size)
    step, baseline = size[0] / (len(heights) + 1), size[1] * 0.9
    for index, height in enumerate(heights):
        draw.rectangle(
            ((index + 0.7) * step, baseline - height * size[1], (index + 1.3) * step, baseline), fill="steelblue"
        )
    draw.line((0, baseline, size[0], baseline), fill="black", width=2)
    return image


def draw_traffic_light(size: Size, lit_color: str) -> Image.Image:
    image, draw = _create_canvas(size, "skyblue")
    width, height = size
    draw.rectangle((width * 0.25, height * 0.05, width * 0.75, height * 0.95), fill="black")
    for index, color in enumerate(("red", "orange", "lime")):
        center = width / 2, height * (0.2 + 0.3 * index)
        draw.circle(center, min(width * 0.2, height * 0.12), fill=color if color == lit_color else "dimgray")
    return image


def draw_battery(size: Size, charge: float) -> Image.Image:
    image, draw = _create_canvas(size)
    left, top, right, bottom = size[0] * 0.1, size[1] * 0.25, size[0] * 0.85, size[1] * 0.75
    draw.rectangle((left, top, left + (right - left) * charge, bottom), fill="red" if charge < 0.25 else "green")
    draw.rectangle((left, top, right, bottom), outline="black", width=2)
    draw.rectangle((right, size[1] * 0.4, size[0] * 0.92, size[1] * 0.6), fill="black")
    return image


def draw_ball(size: Size, x: float, y: float) -> Image.Image:
    """Draw a ball above a lawn. `x` and `y` are fractions of the image width and height."""
    image, draw = _create_canvas(size, "lightcyan")
    draw.rectangle((0, size[1] * 0.85, *size), fill="forestgreen")
    draw.circle((x * size[0], y * size[1]), min(size) / 9, fill="crimson")
    return image
