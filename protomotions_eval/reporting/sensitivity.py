"""Success against each drawn condition, with the other conditions and the clip held fixed.

One least-squares fit of success on all factors gives effects in points of success rate. Unlike a logistic fit it has
an answer when a factor separates successes from failures, and takes one pass over the rows.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from protomotions_eval.results.statistics import bonferroni, wilson_interval

MAX_LEVELS = 20
_BINS = 6
_EPISODES_A_BIN = 25
_MIN_FREEDOM = 10  # The fit needs this many residual degrees of freedom.
_FOLLOWING = 0.5  # A numeric factor is skipped if a text factor explains more than this share of its variance.


@dataclass(frozen=True)
class _Factor:
    name: str
    drawn: np.ndarray
    """[episodes]"""
    terms: dict[str, np.ndarray]
    """Each effect's regressor, [episodes]. Each spans 1, so that its coefficient is a change of the success rate."""
    bins: np.ndarray
    """[episodes], the index of the plotted point to which each episode belongs."""
    places: list[float] | list[str]
    """The factor's value at each plotted point."""
    span: list[float] | None = None


def sensitivity(
    success: np.ndarray, clips: np.ndarray, conditions: Mapping[str, np.ndarray], confidence: float = 0.95
) -> dict[str, Any]:
    """Returns the factors, worst first, each with its effects and its curve. The effects' intervals are simultaneous.

    A numeric factor has a `slope`, the change of success from its lowest value to its highest, and a `bend`, that from
    its middle to its ends. A text factor has an effect for each level but the commonest, against that one.
    A factor's `loss` is how far success falls from its `best` value to its `worst`. See `severity` for the order.

    Args:
        success: [episodes]
        clips: [episodes], numbered from 0 without gaps.
        conditions: By factor, [episodes]. Episodes must have drawn them independently of each other.
    """
    # A column that is all NaN counts as constant.
    varied = {name: it for name, it in conditions.items() if (it != it[0]).any() and (it == it).any()}
    skipped = {name: reason for name, drawn in varied.items() if (reason := _skip_reason(drawn))}
    factors = [_factor(name, drawn) for name, drawn in varied.items() if name not in skipped]
    # Controlling for a number that follows a text factor, as light level follows `lighting`, would hide its effect.
    for kind, number in product(factors, factors):
        if kind.span is None and number.span is not None:
            share = number.terms["slope"]
            if _means(share, kind.bins)[kind.bins].var() > _FOLLOWING * share.var():
                skipped[number.name] = f"follows {kind.name}"
    factors = [factor for factor in factors if factor.name not in skipped]
    # A clip that was played once cannot be held fixed. Its draws do not depend on it, so it only adds noise.
    controlled = bool(np.bincount(clips).min() > 1)
    groups = clips if controlled else np.zeros_like(clips)
    found: list[dict[str, Any]] = []
    if len(success) - (groups.max() + 1) - sum(len(factor.terms) for factor in factors) < _MIN_FREEDOM:
        skipped |= {factor.name: "too few episodes" for factor in factors}
    elif factors:
        found = _fit(success.astype(float), groups, factors, confidence)
        confounded = "varies only with the clip or with other factors"
        skipped |= {factor["name"]: confounded for factor in found if not factor["effects"]}
    found = sorted((factor for factor in found if factor["effects"]), key=severity, reverse=True)
    return {"clip_controlled": controlled, "factors": found, "skipped": skipped}


def severity(factor: dict[str, Any]) -> tuple[bool, float]:
    """Orders factors by their loss. One whose loss may be chance alone is less severe than any with a found effect."""
    return any(effect["found"] for effect in factor["effects"]), factor["loss"]


def _skip_reason(drawn: np.ndarray) -> str | None:
    if drawn.dtype.kind == "U":
        return f"more than {MAX_LEVELS} values" if len(set(drawn.tolist())) > MAX_LEVELS else None
    return None if np.isfinite(drawn).all() else "some episodes have no value"


def _factor(name: str, drawn: np.ndarray) -> _Factor:
    if drawn.dtype.kind == "U":
        levels, bins, counts = np.unique(drawn, return_inverse=True, return_counts=True)
        usual = counts.argmax()
        terms = {f"{level} against {levels[usual]}": bins == i for i, level in enumerate(levels) if i != usual}
        return _Factor(name, drawn, terms, bins, levels.tolist())
    drawn = drawn.astype(float)
    distinct = np.unique(drawn)
    low, high = distinct[[0, -1]].tolist()
    share = (drawn - low) / (high - low)
    terms = {"slope": share} | ({"bend": (2 * share - 1) ** 2} if len(distinct) > 2 else {})
    if len(distinct) <= _BINS:
        return _Factor(name, drawn, terms, np.searchsorted(distinct, drawn), distinct.tolist(), [low, high])
    count = int(np.clip(len(drawn) // _EPISODES_A_BIN, 3, _BINS))
    bins = np.minimum(share * count, count - 1).astype(int)
    bins = (np.cumsum(np.bincount(bins) > 0) - 1)[bins]  # Renumbers the bins without the empty ones.
    return _Factor(name, drawn, terms, bins, _means(drawn, bins).tolist(), [low, high])


def _fit(success: np.ndarray, groups: np.ndarray, factors: list[_Factor], confidence: float) -> list[dict[str, Any]]:
    from scipy.special import stdtrit  # A nominal score never needs this slow import.

    terms = [term for factor in factors for term in factor.terms.values()]
    design = np.empty((len(terms), len(success)))  # Subtracting each group's mean holds the group fixed.
    for row, term in zip(design, terms, strict=True):
        row[:] = term - _means(term, groups)[groups]
    gram = design @ design.T
    # Terms span 1, so eigenvalues below this absolute threshold are rounding errors.
    sizes, axes = np.linalg.eigh(gram)
    axes, sizes = axes[:, sizes > 1e-10 * len(success)], sizes[sizes > 1e-10 * len(success)]
    identified = (axes**2).sum(axis=1) > 1 - 1e-6
    influence = (axes / sizes) @ axes.T @ design  # [terms, episodes], what each outcome adds to each effect.
    outcome = success - _means(success, groups)[groups]
    effects = influence @ outcome
    residuals = outcome - effects @ design
    leverage = np.einsum("te,te->e", influence, design) + 1 / np.bincount(groups)[groups]
    # These are HC2 variances. An exactly fitted episode has no residual, so it gets a 0/1 outcome's greatest variance.
    variances = np.divide(residuals**2, 1 - leverage, out=np.full_like(leverage, 0.25), where=leverage < 1 - 1e-9)

    tail = (1 - bonferroni(confidence, identified.sum())) / 2
    quantile = -stdtrit(len(success) - (groups.max() + 1) - len(sizes), tail)

    def effect(index: int) -> dict[str, Any]:
        squares = influence[index] ** 2
        # Where nearly all succeed or all fail, residuals understate the uncertainty: an outcome that is expected
        # -log(tail) times may still not have been seen.
        unseen = -math.log(tail) * math.sqrt(squares @ squares / squares.sum())
        change, reach = float(effects[index]), math.hypot(quantile * math.sqrt(squares @ variances), unseen)
        return {"change": change, "interval": [change - reach, change + reach], "found": abs(change) > reach}

    found, first = [], 0
    for factor in factors:
        own = range(first, first := first + len(factor.terms))
        adjusted = residuals + sum(effects[i] * (terms[i] - terms[i].mean()) for i in own) + success.mean()
        named = zip(factor.terms, own, strict=True)
        measured = [{"name": name} | effect(i) for name, i in named if identified[i]]
        described = {"name": factor.name, "range": factor.span, "effects": measured}
        found.append(described | _loss(factor, measured) | {"curve": _curve(factor, adjusted)})
    return found


def _loss(factor: _Factor, effects: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the drawn values at which the fitted success is highest and lowest, and the difference between the two.

    Where some effects are found, only those count, so that the noise of a rare level does not inflate the loss.
    """
    found = [effect for effect in effects if effect["found"]]
    # A bend alone is the same at both ends of the range, so only the slope can tell which end is the worse.
    has_bend = factor.span is not None and any(effect["name"] == "bend" for effect in found)
    fitted = np.zeros(len(factor.drawn))
    for effect in effects if has_bend or not found else found:
        fitted += effect["change"] * factor.terms[effect["name"]]
    best, worst = factor.drawn[[fitted.argmax(), fitted.argmin()]].tolist()
    # A parabola that is fitted to a sharp threshold can span more than all of the success.
    return {"loss": min(float(np.ptp(fitted)), 1.0), "best": best, "worst": worst}


def _curve(factor: _Factor, adjusted: np.ndarray) -> list[dict[str, Any]]:
    """Returns success by value, adjusted for the clip and the other factors, with pointwise intervals."""
    rates, counts = _means(adjusted, factor.bins).clip(0, 1).tolist(), np.bincount(factor.bins).tolist()
    return [
        {"value": place, "episodes": count, "success_rate": rate, "interval": wilson_interval(rate, count)}
        for place, rate, count in zip(factor.places, rates, counts, strict=True)
    ]


def _means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.bincount(groups, values) / np.bincount(groups)
