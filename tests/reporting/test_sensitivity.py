"""Factors come in the order of the success that they cost."""

import numpy as np
import pytest

from protomotions_eval.reporting.sensitivity import sensitivity

EPISODES = 100_000


@pytest.mark.parametrize("seed", range(6))
def test_factors_of_any_shape_are_ordered_by_their_planted_losses(seed):
    rng = np.random.default_rng(seed)
    drawn = {name: rng.random(EPISODES) for name in ("inert", "rising", "falling", "both_ends")}
    drawn["rare_level"] = rng.choice(["plain", "dim"], EPISODES, p=[0.98, 0.02])
    harm = {
        "rising": drawn["rising"],
        "falling": 1 - drawn["falling"],
        "both_ends": (2 * drawn["both_ends"] - 1) ** 2,
        "rare_level": drawn["rare_level"] == "dim",
    }
    losses = dict(zip(rng.permutation(list(harm)).tolist(), (0.32, 0.25, 0.18, 0.11), strict=True))
    success = rng.random(EPISODES) > sum(losses[name] * harm[name] for name in harm)
    factors = {it["name"]: it for it in sensitivity(success, np.arange(EPISODES), drawn)["factors"]}

    assert list(factors) == [*losses, "inert"]
    assert {name: factors[name]["loss"] for name in losses} == pytest.approx(losses, abs=0.04)
    ends = {name: [factor["best"], factor["worst"]] for name, factor in factors.items()}
    assert ends["rare_level"] == ["plain", "dim"]
    assert [*ends["rising"], *ends["falling"], ends["both_ends"][0]] == pytest.approx([0, 1, 1, 0, 0.5], abs=0.05)


def test_a_loss_that_may_be_chance_comes_after_a_clear_one():
    rng = np.random.default_rng(0)
    drawn = {"light": np.where(np.arange(4000) < 2, "dim", "plain"), "mass": rng.random(4000)}
    success = (rng.random(4000) > 0.2 * drawn["mass"]) & (drawn["light"] != "dim")
    mass, light = sensitivity(success, np.arange(4000), drawn)["factors"]
    assert (mass["name"], light["effects"][0]["found"]) == ("mass", False)
    assert mass["loss"] < light["loss"]


@pytest.mark.parametrize(("successes", "worst"), [((40, 90, 50), 0.5), ((50, 90, 40), 2.0)])
def test_a_factor_that_hurts_at_both_ends_names_the_lower_end(successes, worst):
    friction = np.repeat([0.5, 1.25, 2.0], 100)
    success = np.concatenate([np.arange(100) < count for count in successes])
    (factor,) = sensitivity(success, np.arange(300), {"friction": friction})["factors"]
    assert [effect["found"] for effect in factor["effects"]] == [False, True]
    assert (factor["best"], factor["worst"], factor["loss"]) == (1.25, worst, pytest.approx(0.5))


def test_a_threshold_loses_no_more_than_all():
    friction = np.random.default_rng(0).random(400)
    (factor,) = sensitivity(friction > 0.5, np.arange(400), {"friction": friction})["factors"]
    assert factor["effects"][0]["change"] > factor["loss"] == 1
