"""An RGB Pillow image whose pixels are worked out when they are needed, and only those that are.

torchvision's own steps run on it, so they draw their own random numbers and check their own arguments. It never
reaches other code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from PIL import Image, ImageFile

from stoker.vision import resizing, warps
from stoker.vision.pixels import Box, Pixels, image_of, pixels_of

Read = Callable[[Box], Pixels]
Info = dict[Any, Any]


class Declined(Exception):
    """The kernels cannot handle this image, so the original steps must run."""


class Unreadable(Exception):
    """The file behind a user's image failed, where it would have failed in the original steps."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class LazyImage(Image.Image):
    def __init__(self, source: Image.Image | Read, size: tuple[int, int], info: Info, used: set[Hashable]) -> None:
        """``used`` collects the kinds of work that were done in Pillow's place, for the comparison with it."""
        super().__init__()
        self._mode, self._size, self.info, self._source, self.used = "RGB", size, info, source, used

    @staticmethod
    def over(value: Any, used: set[Hashable]) -> Any:
        return LazyImage(value, value.size, value.info, used) if is_rgb(value) else value

    @property
    def is_plain(self) -> bool:
        return isinstance(self._source, Image.Image)

    def read(self, box: Box | None = None) -> Pixels:
        source, whole = self._source, (0, 0, *self.size)
        if not isinstance(source, Image.Image):
            return source(box or whole)
        return pixels_of(source if box in (None, whole) else source.crop(box))

    def plain(self) -> Image.Image:
        if not isinstance(self._source, Image.Image):
            self._source = image_of(self.read())
            self._source.info = self.info
        return self._source

    def ready(self) -> LazyImage:
        """Pillow reads an opened file at the first operation on it."""
        if isinstance(self._source, ImageFile.ImageFile):
            try:
                self.plain().load()
            except Exception as error:
                raise Unreadable(error) from None
        return self

    def derived(self, read: Read, size: tuple[int, int], work: Hashable) -> LazyImage:
        self.used.add(work)
        return LazyImage(read, size, dict(self.ready().info), self.used)

    def holding(self, pixels: Pixels, work: Hashable, *, keeps_info: bool) -> LazyImage:
        image = self.derived(lambda box: pixels[box[1] : box[3], box[0] : box[2]], self.size, work)
        image.info = image.info if keeps_info else {}
        return image

    @property
    def im(self) -> Any:
        return self.ready().plain().im

    @im.setter
    def im(self, im: Any) -> None:
        if im is not None:
            raise Declined

    def load(self) -> Any:
        return self.ready().plain().load()

    def _new(self, im: Any) -> Any:
        return LazyImage.over(self.plain()._new(im), self.used)

    def crop(self, box: Any = None) -> Image.Image:
        left, top, right, bottom = box or (0, 0, 0, 0)
        if set(map(type, (left, top, right, bottom))) != {int} or not (
            0 <= left < right <= self.width and 0 <= top < bottom <= self.height
        ):
            return super().crop(box)

        def read(part: Box) -> Pixels:
            return self.read((left + part[0], top + part[1], left + part[2], top + part[3]))

        return self.derived(read, (right - left, bottom - top), "crop")

    def transpose(self, method: Any) -> Image.Image:
        width, height = self.size

        def mirrored(box: Box) -> Pixels:
            return self.read((width - box[2], box[1], width - box[0], box[3]))[:, ::-1]

        def upside_down(box: Box) -> Pixels:
            return self.read((box[0], height - box[3], box[2], height - box[1]))[::-1]

        read = {Image.Transpose.FLIP_LEFT_RIGHT: mirrored, Image.Transpose.FLIP_TOP_BOTTOM: upside_down}.get(method)
        return super().transpose(method) if read is None else self.derived(read, self.size, read.__name__)

    def resize(self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Image.Image:
        usual = resample in resizing.FILTERS and box is reducing_gap is None
        if not usual or list(map(type, size)) != [int, int] or min(size) < 1:
            return super().resize(size, resample, box, reducing_gap)
        size = tuple(size)
        if size == self.size:
            return self.crop((0, 0, *size))

        def read(part: Box) -> Pixels:
            pixels = resizing.resize(self.read, self.size, size, resample, part)
            return pixels_of(self.plain().resize(size, resample).crop(part)) if pixels is None else pixels

        return self.derived(read, size, ("resize", resample, resizing.goes_down_first(self.size, size)))

    def transform(self, size: Any, method: Any, data: Any = None, resample: Any = 0, *args: Any, **named: Any) -> Any:
        if method == Image.Transform.AFFINE and size == self.size and not args and named.keys() == {"fillcolor"}:
            pixels = warps.affine(self.ready().read(), data, resample, named["fillcolor"])
            if pixels is not None:
                return self.holding(pixels, ("affine", resample), keeps_info=True)
        return super().transform(size, method, data, resample, *args, **named)


def is_rgb(value: Any) -> bool:
    """Conversions rewrite a transparent colour in ``info``, and the kernels do not."""
    is_pillows = isinstance(value, Image.Image) and type(value).__module__.startswith("PIL.")
    return is_pillows and value.mode == "RGB" and 0 not in value.size and "transparency" not in value.info
