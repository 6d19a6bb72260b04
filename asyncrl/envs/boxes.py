"""What the dtype and bounds of a `Box` observation space say about its contents."""

import numpy as np
from gymnasium.spaces import Box

_MAX_FLOAT32_INTEGER = 2**24
_PIXEL_DTYPES = np.uint8, np.uint16, np.bool_


def has_pixel_range(box: Box) -> bool:
    return box.dtype in _PIXEL_DTYPES or bool(box.low.min() >= -1 and box.high.max() <= 255)


def is_table(box: Box) -> bool:
    """Distinguish a table of features, whose columns need separate statistics, from an image."""
    if box.dtype in _PIXEL_DTYPES:
        return False
    if len(box.shape) == 2 and not has_pixel_range(box):
        return True
    # Bounds may differ between channels, but not between the pixels along a long axis.
    long_axes = tuple(np.argsort(box.shape, kind="stable")[-2:].tolist())
    return any(
        (bound.min(long_axes) != bound.max(long_axes)).any() for bound in (box.low, box.high)
    )


def select_number_dtype(box: Box) -> str:
    """Return the storage dtype of a continuous observation, which must not lose precision."""
    is_wide_integer = np.issubdtype(box.dtype, np.integer) and (
        max(-int(box.low.min()), int(box.high.max())) > _MAX_FLOAT32_INTEGER
    )
    return "float64" if box.dtype == np.float64 or is_wide_integer else "float32"
