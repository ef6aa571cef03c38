"""``Image.open(file).convert("RGB")`` from bytes. A plain JPEG stays encoded until its pixels are needed."""

from __future__ import annotations

import functools
import io
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from stoker.errors import MissingExtra, add_note

if TYPE_CHECKING:
    from stoker.vision.files import Jpeg

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "ICO", "PCX", "DDS", "QOI", "TGA")
"""Among the others is EPS, for which Pillow runs Ghostscript."""


def open_rgb(data: bytes, name: str) -> Image.Image:
    """``name`` is for an error that comes later."""
    jpeg = _jpeg_reader()(data)
    return _by_pillow(data) if jpeg is None else _encoded(jpeg, jpeg.info, name)


def upright(image: Image.Image) -> Image.Image:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    return image


@functools.cache
def _jpeg_reader() -> Any:
    try:
        from stoker.vision.files import plain_jpeg
    except MissingExtra:
        return lambda data: None
    return plain_jpeg


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _by_pillow(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
    except UnidentifiedImageError:
        raise UnidentifiedImageError(f"it is no image of a known format, and begins with {data[:12]!r}") from None
    image.load()
    # As RGB, a depth map or a scan of more than 8 bits would be clipped to white.
    is_kept = image.mode == "RGB" or image.mode.startswith(("I", "F"))
    return image._new(image.im) if is_kept else image.convert("RGB")


def _encoded(jpeg: Jpeg, info: dict[Any, Any], name: str) -> Image.Image:
    image: Any = Image.Image()
    image._mode, image._size, image.info = "RGB", jpeg.header[:2], dict(info)
    image._jpeg, image._name, image.__class__ = jpeg, name, EncodedImage
    return image  # type: ignore[no-any-return]


class EncodedImage(Image.Image):
    """At the first use of its pixels it turns into a plain ``Image``, so nothing else about it can differ from one."""

    _jpeg: Jpeg
    _name: str

    def _become_plain(self) -> None:
        self.__class__ = Image.Image  # type: ignore[assignment]
        for name in ("_jpeg", "_name"):
            vars(self).pop(name, None)

    def lazy(self, used: set[Hashable]) -> Image.Image:
        """For the kernels, which leave this image as it is."""
        return self._jpeg.lazy(self.info, used)

    def decoded(self) -> Image.Image:
        try:
            self.im = _by_pillow(self._jpeg.data).im
        except Exception as error:
            add_note(error, f"It came from decoding {self._name}.")
            raise
        return self

    @property
    def im(self) -> Any:
        return self.decoded().im

    @im.setter
    def im(self, im: Any) -> None:
        EncodedImage._become_plain(self)
        self.im = im

    def load(self) -> Any:
        return self.decoded().load()

    def close(self) -> None:
        self._become_plain()
        self.close()

    def copy(self) -> Image.Image:
        return _encoded(self._jpeg, self.info, self._name)

    def convert(self, mode: str | None = None, *args: Any, **named: Any) -> Image.Image:
        return self.copy() if mode == "RGB" and not (args or named) else self.decoded().convert(mode, *args, **named)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image.Image) and self.decoded() == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Sent as it is, it would leave the decoding to the trainer's process."""
        return self.decoded().__reduce_ex__(protocol)
