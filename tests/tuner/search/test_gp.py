"""The parts of the search's model, each against an independent answer."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from warptune.tuner.search.acquisition import Covariates
from warptune.tuner.search.encoding import Encoding
from warptune.tuner.search.exploration import RegionExplorer
from warptune.tuner.search.feasibility import FeasibilityModel
from warptune.tuner.search.gp import GaussianProcess, Inputs
from warptune.tuner.search.gp_sampler import CompileCacheModel
from warptune.tuner.search.transfer import SourceProblem, TransferModel


def sample(seed, count=20):
    rng = np.random.default_rng(seed)
    return Inputs(rng.random((count, 4)), rng.normal(size=(count, 2)))


@pytest.mark.parametrize("split", [None, 3])
def test_the_gradient_is_that_of_the_loss(split):
    model, seen, logs = GaussianProcess(np.zeros(4), 1, 0.1, split), sample(0), np.linspace(-1, 1, 6)
    values = np.sin(5 * seen.features[:, 0])
    numeric = approx_fprime(logs, lambda at: model._loss(at, seen, values)[0], 1e-6)
    assert model._loss(logs, seen, values)[1] == pytest.approx(numeric, abs=1e-3)


def test_the_model_finds_the_feature_that_matters_and_predicts_from_it():
    def truth(inputs):
        return np.sin(5 * inputs.features[:, 2]) + inputs.basis[:, 0]

    model, seen, unseen = GaussianProcess(np.zeros(4), 1, 0.01), sample(1, 40), sample(2)
    model.fit(seen, truth(seen))
    assert model.log_lengthscales.argmin() == 2
    assert model.predict(seen, truth(seen), unseen)[0] == pytest.approx(truth(unseen), abs=0.1)


def test_a_trial_under_way_reduces_the_variance_and_leaves_the_mean():
    model, visited = GaussianProcess(np.zeros(4), 1, 0.01), sample(3)
    last, values = Inputs(visited.features[-1:], visited.basis[-1:]), visited.features[:-1, 0]
    (mean, std), (same, less) = (model.predict(rows, values, last) for rows in (visited.first(19), visited))
    assert same == pytest.approx(mean)
    assert less < 0.011 < std


def test_failures_are_predicted_from_this_problem_or_from_earlier_ones():
    encoding, rng = Encoding([{key: list(range(10)) for key in "abc"}]), np.random.default_rng(0)
    times = {tuple(point): 1.0 if sum(point) <= 14 else None for point in encoding.random(60, rng).tolist()}
    asked = np.array([(0, 2, 3, 2), (0, 9, 0, 1), (0, 7, 7, 7), (0, 9, 9, 2)])
    for sources, own in ([], times), ([SourceProblem({}, times)], {}):
        probabilities = FeasibilityModel(encoding, sources, rng).probability(own, asked, encoding.features(asked))
        assert probabilities[:2].min() > 0.8
        assert probabilities[2:].max() < 0.2


def test_each_untried_region_is_offered_with_its_other_parameter_at_its_best():
    """`a` and `b` matter most, and the best `c` is `a`. The trial with a poor `c` does not speak for its region."""
    encoding, rng = Encoding([{name: [0, 1, 2] for name in "abc"}]), np.random.default_rng(0)
    times = {(0, a, b, c): 3 ** (a % 2 + b % 2) * (1 + (a != c) / 2) for _, a, b, c in encoding.every_point()}
    transfer = TransferModel(encoding, [SourceProblem({}, times)], rng)
    explorer = RegionExplorer(encoding, transfer, lambda points, features: np.ones(len(points)), rng)
    tried = np.array([(0, 0, 0, 0), (0, 2, 2, 0)])
    visited = Covariates(encoding.features(tried), transfer.source_log_speeds(tried, encoding.features(tried)))
    first_c = {}
    for _, a, b, c in explorer.unexplored(visited, np.array([1, 0.5])):
        first_c.setdefault((a, b), c)
    assert first_c == {(a, b): a for a in range(3) for b in range(3) if a or b}


def test_a_parameter_that_costs_no_build_is_noticed():
    cache, asked = CompileCacheModel([(0, 5, 0)]), np.array([(0, 1, 2), (0, 5, 0), (0, 5, 1), (0, 3, 0)])
    for point, seconds in [((0, 1, 0), 0.5), ((0, 2, 0), 0.6)]:
        cache.add(point, seconds)
    assert cache.is_cached(asked).tolist() == [False, True, False, False]
    cache.add((0, 1, 1), 0.01)
    assert cache.is_cached(asked).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    "values",
    [[1], [True, False], [16, 32, 48], [0, 1, 2], [-1, 0.5, 3], [None, 1, 2], ["a", "b", "c"], [1, 1.0, 1e300]],
)
def test_any_values_have_features_between_0_and_1(values):
    encoding = Encoding([{"a": values}, {"b": [1, 2]}])
    features = encoding.features(encoding.stacked(list(encoding.every_point())))
    assert features.shape == (len(values) + 2, encoding.width)
    assert ((features >= 0) & (features <= 1)).all()


def test_importance_follows_a_parameters_effect_even_where_a_trend_explains_it():
    encoding, rng = Encoding([{name: [0, 1, 2, 3, 4] for name in "abc"}]), np.random.default_rng(0)
    times = {(0, a, b, c): 2**b * (1 + a % 2 / 4) for _, a, b, c in encoding.every_point()}
    features = encoding.features(encoding.random(200, rng))
    importances = TransferModel(encoding, [SourceProblem({}, times)], rng).importances(features)
    of_a, of_b, of_c = (
        importances[encoding.features(np.array([(0, *one)]))[0] == 1].sum() for one in 4 * np.eye(3, dtype=int)
    )
    assert of_b > of_a > of_c


@pytest.mark.parametrize("share", [0.0, 0.3, 0.9])
def test_failures_with_no_pattern_give_their_rate(share):
    encoding, rng = Encoding([{key: list(range(10)) for key in "abcd"}]), np.random.default_rng(0)
    times = {tuple(point): 1.0 if rng.random() < share else None for point in encoding.random(600, rng).tolist()}
    asked = encoding.random(200, rng)
    probabilities = FeasibilityModel(encoding, [], rng).probability(times, asked, encoding.features(asked))
    assert probabilities.mean() == pytest.approx(share, abs=0.05)
