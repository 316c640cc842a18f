"""Synthetic scans of office documents, with skew, noise and uneven lighting."""

import random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from bench.harness.workloads import WORDS

PAGE_TYPES = ("an invoice", "a letter", "a form", "a report")
PAGE_SIZE = (620, 877)


def generate_page(page_type: str, rng: random.Random) -> Image.Image:
    """Draw a page of random words. Every page has a heading and a paragraph; `page_type` determines what follows."""
    image = Image.new("L", PAGE_SIZE, 255)
    draw, left = ImageDraw.Draw(image), rng.randint(35, 80)

    def draw_text(x: int, y: int, text: str, size: int = 14) -> None:
        draw.text((x, y), text, 20, ImageFont.load_default(size))

    def generate_words(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=count)).capitalize()

    def draw_paragraph(y: int, line_count: int) -> int:
        for line in range(line_count):
            draw_text(left, y + 20 * line, generate_words(rng.randint(7, 10)))
        return y + 20 * line_count + 25

    draw_text(left, rng.randint(35, 70), generate_words(2), rng.randint(20, 30))
    y = draw_paragraph(130, rng.randint(2, 8))
    if page_type == "an invoice":
        for _ in range(rng.randint(3, 9)):
            draw_text(left, y, generate_words(3))
            draw_text(480, y, f"{rng.uniform(1, 900):.2f}")
            draw.line((left, y + 22, 560, y + 22), 90)
            y += 30
    elif page_type == "a form":
        for _ in range(rng.randint(3, 9)):
            draw_text(left, y, f"{generate_words(1)}:")
            draw.rectangle((left + 130, y - 4, left + 130 + rng.choice((22, 200, 330)), y + 18), outline=60)
            y += 38
    elif page_type == "a report":
        for bar_index in range(rng.randint(3, 8)):
            x = left + 55 * bar_index
            draw.rectangle((x, y + rng.randint(0, 130), x + 35, y + 160), rng.randint(60, 190))
        y += 190
    y = draw_paragraph(y, rng.randint(0, 6))
    if page_type == "a letter":
        draw.line([(left + 9 * step, y + rng.randint(0, 35)) for step in range(14)], 30, 2)
        draw_text(left, y + 45, generate_words(2))
    skewed = image.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor=255)
    blurred = skewed.filter(ImageFilter.GaussianBlur(0.6))
    illumination = np.linspace(rng.uniform(0.8, 1), rng.uniform(0.8, 1), PAGE_SIZE[0])
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 6, PAGE_SIZE[::-1])
    return Image.fromarray((np.asarray(blurred) * illumination + noise).clip(0, 255).astype(np.uint8))
