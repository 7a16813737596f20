"""Error bars."""

import math
from statistics import NormalDist


def wilson_interval(rate: float, samples: int, confidence: float = 0.95) -> list[float]:
    """Wilson's score interval, which keeps a width at rates of 0 and 1 and on few samples."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    pull = z * z / samples
    half_width = math.sqrt(pull * rate * (1 - rate) + pull * pull / 4)
    low, high = ((rate + pull / 2 + side * half_width) / (1 + pull) for side in (-1, 1))
    # Rounding must not leave a rate of 0 or 1 outside its own interval.
    return [min(max(low, 0.0), rate), max(min(high, 1.0), rate)]
