"""Intervals, held to exact tests, to an independent fit, and to their stated rates in seeded simulations."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from protomotions_eval.reporting.sensitivity import sensitivity
from protomotions_eval.results.statistics import bonferroni, estimate, mean_interval, wilson_interval

SURELY = 0.9999
"""The confidence for tests of a single draw, of which one in twenty would fail at 95%."""


def changes(gained, lost, clips):
    return np.repeat([1.0, -1.0, 0.0], [gained, lost, clips - gained - lost])


def covers(interval, truth):
    return interval[0] <= truth <= interval[1]


@given(st.integers(1, 200_000), st.floats(0, 1), st.sampled_from([0.95, 0.9999]))
def test_on_zeros_and_ones_the_interval_is_clopper_pearsons(samples, share, confidence):
    successes = round(share * samples)
    exact = stats.binomtest(successes, samples).proportion_ci(confidence)
    ours = mean_interval(changes(successes, 0, samples), 0, 1, confidence)
    assert ours == pytest.approx(list(exact), abs=0.01 * (exact.high - exact.low))


@pytest.mark.parametrize("comparisons", [1, 45])
def test_a_difference_is_clear_when_mcnemars_exact_test_rejects(comparisons):
    confidence = bonferroni(0.95, comparisons)
    for gained, lost in itertools.product(range(1, 20), range(8)):
        rejects = stats.binomtest(gained, gained + lost).pvalue < 1 - confidence
        assert covers(mean_interval(changes(gained, lost, 59), -1, 1, confidence), 0) != rejects


def test_on_fractions_the_interval_is_the_one_that_random_weights_give():
    rng = np.random.default_rng(0)
    values = (rng.binomial(8, 0.7, 25) - rng.binomial(8, 0.6, 25)) / 8
    weights = rng.dirichlet(np.ones(26), 100_000)
    drawn = [np.quantile(weights @ np.append(values, end), share) for end, share in ((-1, 0.025), (1, 0.975))]
    assert mean_interval(values, -1, 1) == pytest.approx(drawn, abs=0.003)


@pytest.mark.parametrize("clips", [1, 4, 25])
def test_differences_are_covered_at_every_rate_and_on_few_clips(clips):
    """Summed over every outcome, so nothing is drawn. The usual mean and standard error is the control."""
    outcomes = np.array([(g, lost, clips - g - lost) for g in range(clips + 1) for lost in range(clips + 1 - g)])
    samples = [changes(gained, lost, clips) for gained, lost, _ in outcomes]

    def least_coverage(intervals):
        rates = itertools.product([0.001, 0.02, 0.1, 0.3, 0.49], repeat=2)
        chances = ((stats.multinomial.pmf(outcomes, clips, [g, lost, 1 - g - lost]), g - lost) for g, lost in rates)
        return min(chance @ [covers(it, truth) for it in intervals] for chance, truth in chances)

    assert least_coverage([mean_interval(it, -1, 1) for it in samples]) >= 0.95
    assert least_coverage([it.mean() + np.array([-1.96, 1.96]) * it.std() / clips**0.5 for it in samples]) < 0.5


def estimated(outcomes, lowest=0):
    """`outcomes` is [clips, repeats], and every episode is a new draw."""
    clips = np.repeat(np.arange(len(outcomes)), outcomes.shape[1])
    return estimate(outcomes.ravel(), clips, np.zeros(outcomes.size, bool), lowest)


def played(rng, chances, repeats):
    return (rng.random((len(chances), repeats)) < chances[:, None]).astype(float)


@pytest.mark.parametrize(("clips", "repeats"), [(1, 32), (2, 16), (4, 3), (32, 1)])
def test_the_rate_on_these_clips_is_covered_at_every_rate(clips, repeats):
    """Summed over every outcome, so nothing is drawn. Wilson's interval is the control."""
    if repeats == 1:  # Only the total matters, so the clips are taken to be alike.
        tallies, intervals = [(k,) for k in range(33)], [estimated(np.arange(32)[:, None] < k) for k in range(33)]
        groups, size = 1, clips
    else:
        tallies, groups, size = list(itertools.product(range(repeats + 1), repeat=clips)), clips, repeats
        intervals = [estimated(np.arange(repeats) < np.array(tally)[:, None]) for tally in tallies]

    def least_coverage(bounds):
        low, high = np.transpose(bounds)
        rates = itertools.combinations_with_replacement([0, 0.005, 0.03, 0.1, 0.5, 0.8, 0.97, 0.995, 1], groups)
        chances = ((stats.binom.pmf(tallies, size, rate).prod(axis=1), np.mean(rate)) for rate in rates)
        return min(chance @ ((low <= truth) & (truth <= high)) for chance, truth in chances)

    assert least_coverage([it.interval for it in intervals]) >= 0.95
    assert least_coverage([wilson_interval(it.mean, clips * repeats) for it in intervals]) < 0.93


@pytest.mark.parametrize(("clips", "repeats"), [(16, 2), (59, 16)])
@pytest.mark.parametrize(
    "shape", [(0.4, 0.1), (0.02, 2), (2, 0.02), (50, 50)], ids=["mixed", "near-0", "near-1", "half"]
)
@pytest.mark.slow
def test_both_intervals_cover_rates_and_paired_differences(clips, repeats, shape):
    """Each run draws new clips, whose chances of success follow a beta distribution."""
    rng, overall, hits = np.random.default_rng(0), shape[0] / sum(shape), []
    for chances in rng.beta(*shape, (800, clips)):
        ours, weaker = played(rng, chances, repeats), played(rng, 0.9 * chances, repeats)
        rate, difference = estimated(ours), estimated(ours - weaker, -1)
        these = covers(rate.interval, chances.mean()), covers(difference.interval, 0.1 * chances.mean())
        others = (
            covers(rate.other_clips_interval, overall),
            covers(difference.other_clips_interval, 0.1 * overall),
        )
        hits.append([*these, *others, covers(rate.interval, overall)])
    coverage = np.mean(hits, axis=0)
    assert coverage[:4].min() > 0.935  # 800 runs measure 95% to within 1.5 points.
    assert coverage[4] < 0.5 or (repeats, shape) != (16, (0.4, 0.1))  # The two intervals answer different questions.


def test_differences_between_clips_do_not_widen_the_interval_on_these_clips():
    found = estimated(np.repeat([1.0, 0.0], [17, 42])[:, None].repeat(20, axis=1))
    assert np.ptp(found.interval) < 0.01 < 0.2 < np.ptp(found.other_clips_interval)


def test_copies_of_an_exact_episode_count_once():
    values, clips = np.array([1, 1, 1, 0, 0, 0]), np.array([0, 0, 0, 1, 1, 1])
    found = estimate(values, clips, np.ones(6, bool))
    assert (found.interval, found.episodes_differ) == (mean_interval(np.array([1.0, 0.0]), 0, 1), False)
    assert estimate(np.array([1, 1, 1, 0]), np.zeros(4, int), np.arange(4) < 3).mean == 0.5


def episodes(rng, clips, repeats, factors=("planted", "inert")):
    """Each episode's clip, its clip's chance of success, and its draws."""
    ids = np.repeat(np.arange(clips), repeats)
    return ids, rng.uniform(0.2, 0.8, clips)[ids], {name: rng.random(len(ids)) for name in factors}


def effects(analysis):
    return {(factor["name"], it["name"]): it for factor in analysis["factors"] for it in factor["effects"]}


def found(analysis):
    return {key for key, effect in effects(analysis).items() if effect["found"]}


@pytest.mark.parametrize(("clips", "repeats"), [(59, 8), (400, 1), (1, 400), (200, 2)])
def test_a_planted_factor_is_found_and_inert_ones_are_not(clips, repeats):
    rng, hits, false_alarms, misses = np.random.default_rng(0), [], [], []
    for _ in range(200):
        ids, chance, drawn = episodes(rng, clips, repeats, ("planted", "a", "b", "c"))
        analysis = sensitivity(rng.random(len(ids)) < chance + 0.4 * (drawn["planted"] - 0.5), ids, drawn)
        truth = {("planted", "slope"): 0.4 * np.ptp(drawn["planted"])}
        hits.append(("planted", "slope") in found(analysis))
        false_alarms.append(bool(found(analysis) - truth.keys()))
        misses.append(not all(covers(it["interval"], truth.get(key, 0)) for key, it in effects(analysis).items()))
    assert np.mean(hits) > (0.6 if repeats == 2 else 0.9)
    assert np.mean(false_alarms) <= np.mean(misses) <= 0.075  # 5%, and the noise of 200 runs.


def test_effects_are_those_of_a_fit_with_a_column_for_each_clip():
    rng = np.random.default_rng(1)
    ids, chance, drawn = episodes(rng, 40, 50, ["payload"])
    drawn["light"] = rng.choice(["bright", "dim", "side"], len(ids), p=[0.2, 0.5, 0.3])
    success = rng.random(len(ids)) < chance - 0.2 * drawn["payload"] * (drawn["light"] == "side")
    share = (drawn["payload"] - drawn["payload"].min()) / np.ptp(drawn["payload"])
    terms = [share, (2 * share - 1) ** 2, drawn["light"] == "bright", drawn["light"] == "side"]
    design = np.column_stack([*terms, np.eye(40)[ids]])
    inverse = np.linalg.pinv(design)
    fitted = inverse @ success
    errors = np.sqrt(inverse**2 @ ((success - design @ fitted) ** 2 / (1 - np.diag(design @ inverse))))

    ours = effects(sensitivity(success, ids, drawn))
    keys = [("payload", "slope"), ("payload", "bend"), ("light", "bright against dim"), ("light", "side against dim")]
    assert [ours[key]["change"] for key in keys] == pytest.approx(fitted[:4])
    reach = np.array([np.ptp(ours[key]["interval"]) / 2 for key in keys]) / errors[:4] / stats.norm.isf(0.025 / 4)
    assert ((reach > 1) & (reach < 1.03)).all()


def test_a_bystander_of_the_cause_or_of_the_clip_is_not_blamed():
    rng = np.random.default_rng(2)
    ids, chance, drawn = episodes(rng, 50, 100)
    drawn |= {"follows_planted": drawn["planted"] + drawn["inert"], "follows_clip": chance + rng.random(len(ids)) / 3}
    del drawn["inert"]
    success = rng.random(len(ids)) < chance + 0.4 * (drawn["planted"] - 0.5)
    assert found(sensitivity(success, ids, drawn, SURELY)) == {("planted", "slope")}
    for name in ("follows_planted", "follows_clip"):
        assert (name, "slope") in found(sensitivity(success, 0 * ids, {name: drawn[name]}, SURELY))


def test_a_factor_that_hurts_at_both_ends_is_found():
    ids, _, drawn = episodes(np.random.default_rng(3), 30, 10)
    analysis = sensitivity(abs(drawn["planted"] - 0.5) < 0.3, ids, drawn)
    assert found(analysis) == {("planted", "bend")}
    rates = [point["success_rate"] for point in analysis["factors"][0]["curve"]]
    assert max(rates[0], rates[-1]) < 0.2 < 0.8 < min(rates[2:4])


@pytest.mark.parametrize("threshold", [-1, 0.5, 2])
def test_separation_gives_finite_intervals_that_keep_a_width(threshold):
    ids, _, drawn = episodes(np.random.default_rng(4), 30, 4)
    analysis = sensitivity(drawn["planted"] > threshold, ids, drawn)
    assert found(analysis) == ({("planted", "slope")} if threshold == 0.5 else set())
    assert all(0.1 < np.ptp(effect["interval"]) < 1 for effect in effects(analysis).values())


def test_factors_that_cannot_be_measured_are_named_and_constants_are_dropped():
    ids, chance, drawn = episodes(np.random.default_rng(5), 30, 4, ["sound", "twin"])
    drawn |= {
        "other_twin": 2 * drawn["twin"],
        "of_the_clip": chance,
        "gaps": np.where(ids == 3, np.nan, drawn["sound"]),
        "serial": np.arange(len(ids)).astype(str),
        "constant": np.ones(len(ids)),
        "same_text": np.full(len(ids), "dim"),
    }
    analysis = sensitivity(chance > 0.5, ids, drawn)
    assert [factor["name"] for factor in analysis["factors"]] == ["sound"]
    assert analysis["skipped"].keys() == {"twin", "other_twin", "of_the_clip", "gaps", "serial"}
    assert not sensitivity(chance > 0.5, ids, {"of_the_clip": chance})["factors"]
    assert "too few" in sensitivity(chance[:8] > 0.5, ids[:8], {"sound": drawn["sound"][:8]})["skipped"]["sound"]


def test_a_million_episodes_show_an_effect_of_two_points():
    rng = np.random.default_rng(6)
    ids, chance, drawn = episodes(rng, 125_000, 8)
    analysis = sensitivity(rng.random(len(ids)) < chance + 0.02 * drawn["planted"], ids, drawn, SURELY)
    assert found(analysis) == {("planted", "slope")}
    assert covers(effects(analysis)["planted", "slope"]["interval"], 0.02)


def test_a_number_that_follows_a_text_factor_does_not_hide_it():
    rng = np.random.default_rng(7)
    light = np.tile(["bright", "dim"], 30)
    drawn = {"light": light, "level": np.where(light == "dim", 0.3, 1.8) + rng.random(60) / 10, "x": rng.random(60)}
    analysis = sensitivity(rng.random(60) < np.where(light == "dim", 0.1, 0.9), np.arange(60), drawn)
    assert found(analysis) == {("light", "dim against bright")}
    assert analysis["skipped"] == {"level": "follows light"}
