"""Words and marks on a frame. Sizes are in 360ths of its height, so they look the same at any resolution."""

from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

RGB = tuple[int, int, int]
INK, RED, GREEN = (28, 34, 44), (205, 40, 40), (20, 128, 72)
_MARGIN = 10


class Overlay:
    def __init__(self, image: np.ndarray) -> None:
        self._image = Image.fromarray(image)
        self._draw = ImageDraw.Draw(self._image, "RGBA")
        self._unit = self._image.height / 360
        self._font = _font(round(13 * self._unit))

    @property
    def image(self) -> np.ndarray:
        return np.asarray(self._image)

    def label(self, text: str, colour: RGB, *, right: bool = False, bottom: bool = False, room: float = 1.0) -> None:
        """A line in a corner, shortened to `room` of the frame's width."""
        unit, (width, height) = self._unit, self._image.size
        margin, padding, tall = _MARGIN * unit, 7 * unit, 22 * unit
        text = _fitted(text, self._font, room * width - 2 * (margin + padding))
        wide = self._font.getlength(text) + 2 * padding
        x, y = width - margin - wide if right else margin, height - margin - tall if bottom else margin
        self._draw.rounded_rectangle([x, y, x + wide, y + tall], 4 * unit, fill=(*colour, 230))
        self._draw.text((x + padding, y + tall / 2), text, "white", self._font, anchor="lm")

    def ring(self, centre: np.ndarray, colour: RGB) -> None:
        radius = 17 * self._unit
        if (np.abs(centre) < 2 * max(self._image.size)).all():
            box = [*(centre - radius), *(centre + radius)]
            self._draw.ellipse(box, fill=(*colour, 50), outline=colour, width=round(2 * self._unit))

    def progress(self, share: float, colour: RGB) -> None:
        width, height = self._image.size
        self._draw.rectangle([0, height - 3 * self._unit, share * width, height], fill=colour)


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def _fitted(text: str, font: Any, width: float) -> str:
    """On one line. The middle gives way, because names often differ only at their ends."""
    whole = "".join(letter if letter.isprintable() else "?" for letter in text)
    text, kept = whole, min(len(whole) // 2, 100)
    while kept > 1 and (len(text) > 2 * 100 or font.getlength(text) > width):
        kept -= 1
        text = f"{whole[:kept]}...{whole[-kept:]}"
    return text
