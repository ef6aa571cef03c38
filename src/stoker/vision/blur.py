"""torchvision's Gaussian blur of a Pillow image, bit for bit.

A pass down and a pass across estimate each level. Only where the estimate is too near a half to tell how torch would
round are all of the kernel's taps summed, in torch's order.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.system import simd
from stoker.system.simd import Memory, Value, Variable
from stoker.vision.pixels import Pixels

_PIXELS = 8
_LANES = 4 * _PIXELS
_NEGLIGIBLE = 1e-7
_MOST_TAPS = 128 * 128
_CEILING = 255.5
"""No sum of that many taps passes it, if their weights add up to 1.0001 at most."""
_SCALE = 2.0**64
"""Lifts the weights clear of denormals, which are slow. Sums of their whole multiples are exact, so no bit changes."""
_MOST_PROBES = 16
"""A probe costs more than torchvision's blur, so it would never pay where every image has another size."""
_orders: dict[tuple[Any, ...], bool] = {}


def blur(pixels: Pixels, kernel: NDArray[np.float32]) -> Pixels | None:
    """Reflect, convolve and round. None means that the original must run."""
    (height, width), (rows, columns) = pixels.shape, kernel.shape
    weights = kernel.astype(np.float64, order="C")
    fits = width >= _PIXELS and rows % 2 and columns % 2 and rows // 2 < height and columns // 2 < width
    averages = kernel.dtype == np.float32 and weights.min() >= 0 and abs(weights.sum() - 1) <= 1e-4
    if not (fits and averages and kernel.size <= _MOST_TAPS and _order_known(pixels.shape, kernel.shape)):
        return None
    (down, top), (across, left) = _trimmed(weights.sum(1)), _trimmed(weights.sum(0))
    missed = weights.copy()
    missed[top : rows - top, left : columns - left] -= np.outer(down, across)
    error = _CEILING * np.abs(missed).sum() + _rounding(weights.ravel()) + _rounding(down) + _rounding(across)
    padded, out = _reflected(pixels, rows // 2, columns // 2), np.empty(pixels.shape, np.uint32)
    line = np.empty(4 * padded.shape[1], np.float32)
    estimate = down.astype(np.float32), top, across.astype(np.float32), left, line
    # The margin covers the second pass's gain of up to 1.0001, and the rounding of the limit itself.
    limit = float(0.5 - 1.001 * error - 1e-7)
    _blur(padded, (weights * _SCALE).astype(np.float32), rows, columns, out, height, width, *estimate, limit)
    return out


def _trimmed(weights: NDArray[np.float64]) -> tuple[NDArray[np.float64], int]:
    """The weights that matter, as float32 holds them, and how many are left out at each end."""
    skipped = int((weights + weights[::-1] > _NEGLIGIBLE).argmax())
    return weights[skipped : len(weights) - skipped].astype(np.float32).astype(np.float64), skipped


def _rounding(weights: NDArray[np.float64]) -> float:
    """The most that a float32 sum of weighted levels can be off.

    Each fused step is off by no more than half the spacing of floats at its result, and no more than what it adds.
    """
    _, exponents = np.frexp(_CEILING * weights.cumsum())
    return float(np.minimum(np.ldexp(1.0, exponents - 25), _CEILING * weights).sum())


def _reflected(pixels: Pixels, top: int, left: int) -> Pixels:
    """The fourth byte is cleared, so that it is never in doubt."""
    height, width = pixels.shape
    padded = np.empty((height + 2 * top, width + 2 * left), np.uint32)
    np.bitwise_and(pixels, 0xFFFFFF, out=padded[top : top + height, left : left + width])
    for view, margin in ((padded[top : top + height].T, left), (padded, top)):
        for side in (view, view[::-1]):
            side[:margin] = side[2 * margin : margin : -1]
    return padded


def _settings() -> tuple[Any, ...]:
    """What torch's choice of a convolution depends on, besides shapes."""
    import torch

    mkldnn = torch.backends.mkldnn
    precision = getattr(getattr(mkldnn, "conv", None), "fp32_precision", None)
    return torch.get_num_threads(), mkldnn.enabled, precision, torch.is_autocast_enabled("cpu")


def _order_known(shape: tuple[int, ...], taps: tuple[int, ...]) -> bool:
    key = (shape, taps, _settings())
    if key not in _orders and len(_orders) < _MOST_PROBES:
        _orders[key] = _sums_in_our_order(shape, taps)
    return _orders.get(key, False)


def _sums_in_our_order(shape: tuple[int, ...], taps: tuple[int, ...]) -> bool:
    """Whether torch sums as ``_summed`` does. Another order would show in few bytes, but in most floats."""
    import torch

    (rows, columns), random = taps, np.random.default_rng(0)
    pixels, kernel = random.integers(1 << 24, size=shape, dtype=np.uint32), random.random(taps, np.float32)
    ours = np.empty((*shape, 4), np.float32)
    _convolve(_reflected(pixels, rows // 2, columns // 2), kernel, rows, columns, ours, *shape)
    image = torch.from_numpy(pixels.view(np.uint8).reshape(ours.shape)[..., :3].copy()).permute(2, 0, 1).unsqueeze(0)
    padded = torch.nn.functional.pad(image.float(), [columns // 2] * 2 + [rows // 2] * 2, mode="reflect")
    theirs = torch.conv2d(padded, torch.from_numpy(kernel).expand(3, 1, rows, columns), groups=3)
    return np.array_equal(theirs[0].float().permute(1, 2, 0).numpy(), ours[..., :3])


def _levels(padded: Memory, at: Value) -> Value:
    return padded.load(at, _PIXELS).view(np.uint8).to(np.int32).to(np.float32)


def _zeros() -> Variable:
    return Variable(simd.constant(0, np.float32, _LANES))


def _summed(padded: Memory, corner: Value, stride: Value, kernel: Memory, rows: Value, columns: Value) -> Value:
    total = _zeros()
    for y in simd.loop(rows):
        for x in simd.loop(columns):
            total.value = simd.fma(_levels(padded, corner + y * stride + x), kernel[y * columns + x], total.value)
    return total.value


@simd.kernel
def _convolve(
    padded: Memory, kernel: Memory, rows: Value, columns: Value, out: Memory, height: Value, width: Value
) -> None:
    stride = width + columns - 1
    for y in simd.loop(height):
        for x in simd.chunks(width, _PIXELS):
            out[4 * (y * width + x)] = _summed(padded, y * stride + x, stride, kernel, rows, columns)


@simd.kernel
def _blur(
    padded: Memory,
    kernel: Memory,
    rows: Value,
    columns: Value,
    out: Memory,
    height: Value,
    width: Value,
    down: Memory,
    top: Value,
    across: Memory,
    left: Value,
    line: Memory,
    limit: Value,
) -> None:
    stride = width + columns - 1
    for y in simd.loop(height):
        for x in simd.chunks(stride - 2 * left, _PIXELS):
            total = _zeros()
            for tap in simd.loop(rows - 2 * top):
                total.value = simd.fma(_levels(padded, (y + top + tap) * stride + left + x), down[tap], total.value)
            line[4 * x] = total.value
        for x in simd.chunks(width, _PIXELS):
            total = _zeros()
            for tap in simd.loop(columns - 2 * left):
                total.value = simd.fma(line.load(4 * (x + tap), _LANES), across[tap], total.value)
            with simd.when((simd.absolute(total.value - simd.rint(total.value)) >= limit.to(np.float32)).any()):
                total.value = _summed(padded, y * stride + x, stride, kernel, rows, columns) * (1 / _SCALE)
            out[y * width + x] = simd.to_byte(simd.rint(total.value).to(np.int32)).view(np.uint32)
