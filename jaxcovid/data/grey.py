"""Limits on an image's size, and the scaling of deep samples to 8 bits."""

import numpy as np

MAX_PIXELS = 64_000_000


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is more pixels than the limit of {MAX_PIXELS:,}")


def to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale by the range that the samples were written in.

    That is the fewest bits (8 or more) that hold them, or 0 to 1 for fractions. Samples with
    negative values have no such range, and are stretched between their extremes.
    """
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype.kind not in "buif":
        raise ValueError(f"pixels must be numbers, not {samples.dtype}")
    low, high = float(samples.min()), float(samples.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("holds pixels that are NaN or infinite")
    if low < 0:
        return stretch(samples, low, high)
    return stretch(samples, 0, 1 if high <= 1 else 2 ** max(int(high).bit_length(), 8) - 1)


def stretch(samples: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` to 0 and `high` to 255, clipping what lies outside."""
    scaled = samples.astype(np.float32)
    scaled -= low
    scaled *= 255 / max(high - low, 1e-30)
    scaled += 0.5
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)
