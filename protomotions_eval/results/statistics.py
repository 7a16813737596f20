"""Error bars."""

import math
from statistics import NormalDist

import numpy as np


def wilson_interval(rate: float, samples: int, confidence: float = 0.95) -> list[float]:
    """Wilson's score interval, which keeps a width at rates of 0 and 1 and on few samples."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    pull = z * z / samples
    half_width = math.sqrt(pull * rate * (1 - rate) + pull * pull / 4)
    low, high = ((rate + pull / 2 + side * half_width) / (1 + pull) for side in (-1, 1))
    # Rounding must not leave a rate of 0 or 1 outside its own interval.
    return [min(max(low, 0.0), rate), max(min(high, 1.0), rate)]


def mean_interval(values: np.ndarray, lowest: float, highest: float, confidence: float = 0.95) -> list[float]:
    """Gaffke's interval for the mean of independent values that lie within known bounds.

    It assumes no distribution, and allows for one more value at the far bound, so few values, or values that are all
    the same, give a wide interval. On zeros and ones it is Clopper and Pearson's. On paired differences of those, it
    leaves out 0 when McNemar's exact test rejects.
    """
    distinct, counts = np.unique(values, return_counts=True)
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    return [lowest + _least_mean(distinct - lowest, counts, z), highest - _least_mean(highest - distinct, counts, z)]


def bonferroni(confidence: float, statements: int) -> float:
    """The confidence that each of these statements needs, so that all hold together."""
    return 1 - (1 - confidence) / max(statements, 1)


def _least_mean(gaps: np.ndarray, counts: np.ndarray, z: float) -> float:
    """The quantile at -z of the mean of these gaps and a gap of 0, under uniformly random (Dirichlet) weights.

    The saddlepoint approximation (Barndorff-Nielsen's r*) gives it without drawing any weights.
    """
    from scipy.optimize import brentq  # Slow to import, and scoring never gets here.

    if not gaps.any():
        return 0.0
    gaps, counts = np.append(gaps, 0), np.append(counts, 1)
    total = counts.sum()

    def weights(log_tilt: float) -> np.ndarray:
        tilted = 1 / (1 + math.exp(log_tilt) * gaps)
        return tilted * total / (counts @ tilted)

    def excess(log_tilt: float) -> float:
        weight = weights(log_tilt)
        r, u = math.sqrt(-2 * counts @ np.log(weight)), math.sqrt(counts @ (weight - 1) ** 2)
        return r + math.log(u / r) / r - z

    spread = math.sqrt(counts @ (gaps - counts @ gaps / total) ** 2)
    return float(counts @ (gaps * weights(brentq(excess, math.log(0.05 / spread), 100))) / total)
