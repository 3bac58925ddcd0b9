"""Images that the store keeps as files, and decodes as they are read."""

from typing import Self


class ImageFile(bytes):
    """A JPEG or a PNG that stands for a row of uint8 pixels, whose `shape` is [3, H, W]."""

    shape: tuple[int, ...]

    @classmethod
    def of(cls, content: bytes, shape: tuple[int, ...]) -> Self:
        (file := cls(content)).shape = shape
        return file
