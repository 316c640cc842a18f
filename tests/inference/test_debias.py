import itertools

import numpy as np
import pytest

from jev_gguf import Decider, RequestError
from tests.helpers import NOUL


def make_choice_questions(names):
    return {"q": {"type": "choice", "instructions": "Which?", "criteria": list(names)}}


def get_distribution(decider, names, **options):
    return decider.decide("late", make_choice_questions(names), **options)["answers"]["q"]["probabilities"]


def test_debias_full_is_invariant_to_option_order(decider):
    orders = list(itertools.permutations(["door", "card", "week"]))
    distributions = [get_distribution(decider, order, debias="full") for order in orders]
    assert all(actual == pytest.approx(distributions[0], abs=1.01e-6) for actual in distributions)
    assert [list(actual) for actual in distributions] == [list(order) for order in orders]
    assert get_distribution(decider, orders[0]) != pytest.approx(get_distribution(decider, orders[1]), abs=1e-3)


def test_debias_count_averages_probabilities_of_first_rotations(decider):
    distributions = [get_distribution(decider, order) for order in ("abc", "bca")]
    assert get_distribution(decider, "abc", debias=2) == pytest.approx(
        {name: (distributions[0][name] + distributions[1][name]) / 2 for name in "abc"}, abs=2e-6
    )


def test_debias_full_averages_log_probabilities_of_all_rotations(decider):
    distributions = [get_distribution(decider, order) for order in ("abc", "bca", "cab")]
    weights = {name: np.prod([rotation[name] for rotation in distributions]) ** (1 / 3) for name in "abc"}
    expected = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    assert get_distribution(decider, "cba", debias="full") == pytest.approx(expected, abs=1e-4)


def test_debias_full_rotates_noul_but_not_score(decider):
    questions = NOUL | {"s": {"type": "score", "criteria": ["low", "mid", "high"]}}
    prompts = decider.decide("late", questions, debias="full", debug=True)["x_jev"]["prompts"]
    assert list(prompts) == ["q", "q@1", "s"]
    assert "A. no: " in prompts["q@1"]
    assert "A. level 1: mid" in decider.decide("late", questions, debias=9, debug=True)["x_jev"]["prompts"]["s@1"]


def test_debias_margin_stops_early_regardless_of_option_order(decider):
    def run_with_margin(names, margin):
        result = decider.decide("late", make_choice_questions(names), debias="full", debias_margin=margin, debug=True)
        return list(result["x_jev"]["prompts"]), result["answers"]["q"]["probabilities"]

    rotation_keys, probabilities = run_with_margin("abcdefghi", 1e-9)
    assert len(rotation_keys) == 4
    assert run_with_margin("ihgfedcba", 1e-9) == (rotation_keys, pytest.approx(probabilities, abs=1.01e-6))
    assert run_with_margin("abcdefghi", 1)[1] == get_distribution(decider, "abcdefghi", debias="full")


def test_debias_default_applies_unless_request_overrides_it(model_dir, decider):
    with Decider(model_dir, threads=1, debias="full") as debiased:
        assert get_distribution(debiased, "abc") == get_distribution(decider, "abc", debias="full")
        assert get_distribution(debiased, "abc", debias=1) == get_distribution(decider, "abc")


@pytest.mark.parametrize("options", [{"debias": 0}, {"debias": "half"}, {"debias": True}, {"debias_margin": 2}])
def test_debias_validation_names_invalid_parameter(decider, options):
    with pytest.raises(RequestError) as error_info:
        get_distribution(decider, "ab", **options)
    assert error_info.value.param in options
