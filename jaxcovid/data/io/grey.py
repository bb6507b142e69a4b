"""Limits on an image's size, and the scaling of deep samples to 8 bits."""

import numpy as np

MAX_PIXELS = 64_000_000
MAX_EXAMINED = 1 << 16
# Values this many times the picture's own spread away from it are no part of it.
FAR = 2.0
STRAY_SHARE = 0.001
# How far resampling or filtering may push fractions past 0 and 1.
OVERSHOOT = 0.1


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is more pixels than the limit of {MAX_PIXELS:,}")


def to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale from 0 to the white of the range that the samples were written in.

    Samples that go well below 0 have no such range, and are stretched between their extremes.
    """
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype.kind not in "buif":
        raise ValueError(f"pixels must be numbers, not {samples.dtype}")
    low, high = extremes(samples)
    return stretch(samples, *((low, high) if low < -OVERSHOOT * high else (0, _white(high))))


def extremes(samples: np.ndarray, slack: float = 0.0) -> tuple[float, float]:
    """The darkest and the brightest value, but for hot pixels and burned-in markers.

    Args:
        slack: Take a true extreme that lies within this share of the range outside it.
    """
    least, most = float(samples.min()), float(samples.max())
    if not np.isfinite([least, most]).all():
        raise ValueError("holds pixels that are NaN or infinite")
    # Odd, so that it does not fall in step with rows whose length is a power of two.
    values = np.sort(samples.ravel()[:: samples.size // MAX_EXAMINED | 1].astype(np.float32))
    if samples.dtype.kind in "iu" and samples.itemsize > 1:
        limits = np.iinfo(samples.dtype)
        values = values[(values < limits.max) & (values != (limits.min or -1))]
    if len(values):
        dark, bright = values[[len(values) // 20, -1 - len(values) // 20]]
        reach = FAR * (bright - dark)
        near = values[(values >= dark - reach) & (values <= bright + reach)]
        stray = int(STRAY_SHARE * len(near))
        low, high = float(near[stray]), float(near[-1 - stray])
        if low < high:
            room = slack * (high - low)
            return least if least >= low - room else low, most if most <= high + room else high
    return least, most


def _white(brightest: float) -> float:
    """The top of the range, 1 or 2^bits - 1, for a picture that reaches three quarters of it.

    Between ranges it rises steadily, so that one more grey level never dims a picture at a stroke.
    """
    points = [(1 + OVERSHOOT, 1.0), (1.5, 1.5), (32, 32), (64, 255), (255, 255)]
    for bits in range(9, 33):
        points += [(0.75 * 2**bits, 2**bits - 1), (2**bits - 1, 2**bits - 1)]
    heights, whites = zip(*points, strict=True)
    return float(np.interp(brightest, heights, whites, right=brightest))


def stretch(samples: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` to 0 and `high` to 255, clipping what lies outside."""
    scaled = samples.astype(np.float32)
    scaled -= low
    scaled *= 255 / max(high - low, 1e-30)
    scaled += 0.5
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)
