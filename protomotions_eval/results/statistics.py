"""Confidence intervals for success rates and for their paired differences."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, gammaincinv

MIN_CLIPS_TO_GENERALISE = 10
"""On fewer clips, an interval for other clips spans most of the possible range and is left out."""


class Estimate(NamedTuple):
    """The mean of a value that each episode has, such as its success."""

    mean: float
    interval: list[float]
    """The confidence interval for the mean over many more episodes of these clips."""
    other_clips_interval: list[float] | None
    """The interval for the mean over other clips like these. None on too few clips, or unless `episodes_differ`."""
    episodes_differ: bool
    """Whether every clip has several distinct episodes. If not, `interval` treats each clip as one sample."""
    by_clip: np.ndarray
    """[clips], the mean of each clip's episodes."""


def estimate(
    values: np.ndarray, clips: np.ndarray, exact: np.ndarray, lowest: float = 0.0, confidence: float = 0.95
) -> Estimate:
    """Returns the mean with its intervals. Arrays are [episodes].

    Args:
        values: From `lowest` to 1.
        clips: Each episode's clip, numbered from 0 without gaps.
        exact: True for episodes in which nothing is random. Those of one clip are copies, and count as one.
    """
    values, clips = _without_copies(values.astype(float), clips, exact)
    counts = np.bincount(clips)
    by_clip, mean = np.bincount(clips, values) / counts, float(values.mean())
    low, high = mean_interval(values, lowest, 1, confidence)
    if counts.min() < 2:
        return Estimate(mean, [low, high], None, False, by_clip)

    # The interval above counts differences between clips as noise. For fixed clips, only the spread within each counts.
    variance = float((np.bincount(clips, (values - by_clip[clips]) ** 2) * counts / (counts - 1)).sum())
    low = max(low, mean - _deviation_bound(variance, values.max() - lowest, confidence) / len(values))
    high = min(high, mean + _deviation_bound(variance, 1 - values.min(), confidence) / len(values))
    other_clips = mean_interval(by_clip, lowest, 1, confidence) if len(counts) >= MIN_CLIPS_TO_GENERALISE else None
    return Estimate(mean, [low, high], other_clips, True, by_clip)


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
    if (lowest, highest) == (0, 1) and np.isin(distinct, (0, 1)).all():
        ones, zeros, tail = counts[distinct == 1].sum(), counts[distinct == 0].sum(), (1 - confidence) / 2
        low = betaincinv(ones, zeros + 1, tail) if ones else 0
        return [float(low), float(betaincinv(ones + 1, zeros, 1 - tail) if zeros else 1)]
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    return [lowest + _least_mean(distinct - lowest, counts, z), highest - _least_mean(highest - distinct, counts, z)]


def bonferroni(confidence: float, statements: int) -> float:
    """Returns the confidence that each of these statements needs, so that all hold together."""
    return 1 - (1 - confidence) / max(statements, 1)


def _without_copies(values: np.ndarray, clips: np.ndarray, exact: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replaces each clip's exact episodes by their mean. They can differ only on an engine that is not repeatable."""
    counts = np.bincount(clips[exact])
    owners = np.flatnonzero(counts)
    means = np.bincount(clips[exact], values[exact])[owners] / counts[owners]
    return np.concatenate([values[~exact], means]), np.concatenate([clips[~exact], owners])


def _deviation_bound(variance: float, jump: float, confidence: float) -> float:
    """Bounds how far a sum with this variance lies from its expectation, if one outcome can move it by `jump`.

    This is Fay and Feuer's gamma bound. It allows for one more such outcome, so it is not 0 when the variance is.
    """
    if not jump:
        return 0.0
    shape = variance / jump**2
    return float(jump * (gammaincinv(shape + 1, (1 + confidence) / 2) - shape))


def _least_mean(gaps: np.ndarray, counts: np.ndarray, z: float) -> float:
    """Returns the quantile at -z of the mean of these gaps and a gap of 0, under uniformly random (Dirichlet) weights.

    The saddlepoint approximation (Barndorff-Nielsen's r*) gives it without drawing any weights.
    """
    from scipy.optimize import brentq  # Slow to import, and most scores never get here.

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
