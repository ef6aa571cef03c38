import zlib

import numpy as np
import pytest

from stoker.sources.images.render import painter
from stoker.sources.images.resample import resample
from tests.support import run_script


def test_pixels_are_those_that_earlier_releases_gave():
    rng, sides, total = np.random.default_rng(0), [1, 2, 3, 7, 8, 9, 17, 33, 224, 301], 0
    table = np.arange(3 * 256, dtype=np.uint16).reshape(3, 256)
    for _ in range(400):
        rows, columns, height, width = rng.choice(sides, 4).tolist()
        pixels = rng.integers(256, size=(rows, 4 * columns), dtype=np.uint8)
        box = rng.choice([0, 1, *rng.random(4)], 4) * [columns, rows, columns, rows]
        out = np.zeros((3, height, width), np.uint16)
        resample(pixels, tuple(box.tolist()), int(rng.choice([1, 2, 8])), table, out)
        total = zlib.crc32(out, total)
    assert total == 1772824211


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, ::-1, ::-1], np.s_[1::2, 2:]])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_transforms_result_is_copied_whatever_its_strides(planar, view, order):
    rgb = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8).copy(order)[view]
    paint = painter("float32", None, planar)
    out = np.empty(paint.shape(*rgb.shape[:2]), np.float32)
    paint.copy(rgb, out)
    assert np.array_equal(out.transpose(1, 2, 0) if planar else out, (rgb / 255).astype(np.float32))


@pytest.mark.parametrize("fence", ["before", "after"])
def test_the_kernel_stays_in_bounds(tmp_path, fence):
    script = """
        import ctypes, io, mmap, sys
        import numpy as np
        from PIL import Image
        from stoker.sources.images import resample
        from stoker.sources.images.decode import Picture
        from stoker.sources.images.render import painter, upright_size

        def fenced(array):
            "A copy that touches a page which cannot be read or written."
            size = array.nbytes + -array.nbytes % mmap.PAGESIZE
            memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
            page, start = (0, mmap.PAGESIZE) if sys.argv[1] == "before" else (size, size - array.nbytes)
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
            copy = np.ndarray(array.shape, array.dtype, memory, start)
            copy[...] = array
            return copy

        def kernel(pixels, scratch, table, out, *others, original=resample._kernel):
            scratch[...] = -12345  # What an earlier use of the memory left must not show.
            original(*map(fenced, (pixels, scratch, table)), out, *others)

        resample._kernel = kernel
        painters = [painter(), painter(planar=True)]
        rng, sides, worst = np.random.default_rng(0), [1, 2, 3, 7, 9, 17, 33, 301], 0
        for at in range(1500):
            file, orientation, paint = io.BytesIO(), int(rng.integers(1, 9)), painters[at % 2]
            Image.new("L", rng.choice(sides, 2).tolist(), 200).save(file, "JPEG" if at % 5 else "BMP")
            picture = Picture(file.getvalue(), 1 << 20)
            box = rng.choice([0, 1, *rng.random(2)], 4) * np.tile(upright_size(picture, orientation), 2)
            out = fenced(np.zeros(paint.shape(*rng.choice(sides[:-1], 2)), np.uint8))
            paint.paint(picture, tuple(box.tolist()), orientation, out, rough=at % 3 > 0)
            worst = max(worst, np.abs(out - 200.0).max())
        print(worst)
        """
    assert float(run_script(tmp_path, script, fence).stdout) <= 1
