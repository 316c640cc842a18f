"""The fallback model, with its real weights."""

import json
import logging
from statistics import mean

import pytest
from PIL import Image, ImageDraw

from jev_gguf import Decider
from jev_gguf.api.protocols.systemone import EXAMPLE
from jev_gguf.inference import readout_check
from tests.helpers import run_cli

INTENTS = ["a refund", "to track a parcel", "to fix a crash", "to reset a password"]


@pytest.fixture(scope="module")
def fallback_decider(fallback_model_dir):
    with Decider(fallback_model_dir) as decider:
        yield decider


@pytest.mark.parametrize(
    ("ticket", "intent"),
    [
        ("I was charged twice for my order. Please refund the second payment.", "a refund"),
        ("My parcel has not arrived and the tracking has not moved for a week.", "to track a parcel"),
        ("The app crashes with an error every time I open it.", "to fix a crash"),
        ("I forgot my password and cannot sign in.", "to reset a password"),
    ],
)
def test_fallback_model_classifies_support_tickets(fallback_decider, ticket, intent):
    question = {"type": "choice", "instructions": "What does the customer want?", "criteria": INTENTS}
    assert fallback_decider.decide(ticket, {"q": question})["answers"]["q"]["choice"] == intent


def test_fallback_model_passes_only_names_readout_check_with_wide_margins(fallback_decider):
    runtime = fallback_decider.pipeline.runtime
    means = {
        readout: mean(
            readout_check.compute_correct_probability(runtime, runtime.readout_registry.find(readout), *case)
            for case in readout_check.CASES
        )
        for readout in readout_check.PASS_THRESHOLDS
    }
    assert fallback_decider.readout == "names"
    assert means["letters"] + 0.3 < readout_check.PASS_THRESHOLDS["letters"]
    assert means["names"] - 0.3 > readout_check.PASS_THRESHOLDS["names"]


@pytest.mark.parametrize(
    ("state", "criteria", "answer"),
    [
        ("I was charged twice.", ["billing", "delivery"], "billing"),
        ("Where is my parcel?", {"opt_1": "Charges and refunds", "opt_2": "Late or lost parcels"}, "opt_2"),
        ("My cat is called Tom.", ["billing", "delivery", "other"], "other"),
        ("I was charged twice.", ["other", "billing", "delivery"], "billing"),
    ],
)
def test_fallback_model_uses_names_descriptions_and_catch_all_option(fallback_decider, state, criteria, answer):
    question = {"type": "choice", "instructions": "What is this about?", "criteria": criteria}
    assert fallback_decider.decide(state, {"q": question})["answers"]["q"]["choice"] == answer


def test_fallback_model_answers_api_example_without_first_option_bias(fallback_decider):
    answers = fallback_decider.submit(EXAMPLE).result()["answers"]
    assert answers["want"]["choice"] == "a refund" != EXAMPLE["questions"]["want"]["criteria"][0]
    unrelated_answers = fallback_decider.decide("Where is my parcel?", EXAMPLE["questions"])["answers"]
    assert answers["refund"]["noul"] > 0.5 > unrelated_answers["refund"]["noul"]


def test_fallback_model_classifies_image_as_single_tile(fallback_decider):
    image = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).ellipse((160, 80, 480, 400), fill="green")
    questions = {
        "colour": {"type": "choice", "instructions": "What colour is the shape?", "criteria": ["red", "green", "blue"]},
        "shape": {"type": "choice", "instructions": "What shape is it?", "criteria": ["circle", "square", "triangle"]},
    }
    result = fallback_decider.decide("", questions, images=[image])
    assert [answer["choice"] for answer in result["answers"].values()] == ["green", "circle"]
    assert result["usage"]["input_tokens"] < 160
    nouls = {
        shape: {"type": "noul", "instructions": f"Is there a {shape}?"} for shape in ("green circle", "red square")
    }
    present, absent = fallback_decider.decide("", nouls, images=[image])["answers"].values()
    assert present["noul"] > 0.5 > absent["noul"]


def test_fallback_model_loads_without_warning_and_reads_video_as_images(fallback_model_dir, caplog):
    with caplog.at_level(logging.WARNING), Decider(fallback_model_dir) as decider:
        assert not caplog.text
        frames = [Image.new("RGB", (64, 64), "blue")] * 2
        question = {"type": "choice", "instructions": "What colour is it?", "criteria": ["red", "blue"]}
        result = decider.decide("", {"q": question}, videos=[{"frames": frames}])
    assert result["answers"]["q"]["choice"] == "blue"
    assert result["usage"]["input_tokens"] > 2 * 64


@pytest.mark.slow
def test_ask_prints_bars_or_json(fallback_model_dir):
    arguments = [
        "ask",
        "What does the customer want?",
        "-m",
        fallback_model_dir,
        "-s",
        "-",
        *(f"--option={intent}" for intent in INTENTS),
    ]
    ticket = "I forgot my password and cannot sign in."
    bars = run_cli(*arguments, input=ticket).stdout.splitlines()
    assert max(bars[:4], key=lambda line: line.count("█") + line.count("#")).startswith("to reset a password")
    assert json.loads(run_cli(*arguments, "--json", input=ticket).stdout)["answers"]["answer"]["choice"] == INTENTS[3]
