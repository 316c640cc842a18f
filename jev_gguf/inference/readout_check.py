"""The readout check: selects a general-purpose model's readout (scoring method) by running easy questions.

`letters` is tried before `names`, because its prompt lets the model compare the options. Models score far from
`PASS_THRESHOLDS`, and a mean probability barely changes with a device's rounding, so all machines get the same result.
"""

import logging
from dataclasses import replace

from jev_gguf.errors import ModelError, RequestError
from jev_gguf.inference.fingerprint import compute_digest
from jev_gguf.inference.request_state import RequestState
from jev_gguf.inference.runtime import Runtime
from jev_gguf.inference.scoring.registry import ReadoutConfig
from jev_gguf.models import readout_check_cache
from jev_gguf.schema.request import Option, Question, Request
from jev_gguf.settings import LETTERS, NAMES

log = logging.getLogger(__name__)

# Ten options, because a model that handles three can still fail with ten.
_TOPICS = ("music", "cooking", "cars", "football", "medicine", "weather", "banking", "gardening", "computers", "law")
_QUESTION = Question("topic", "choice", "What is the topic?", tuple(map(Option, _TOPICS)))
CASES = (
    ("The roses need pruning, and the flower beds are full of weeds.", "gardening"),
    ("The striker scored twice, and the goalkeeper saved a penalty.", "football"),
    ("The judge sentenced the defendant after the jury's verdict.", "law"),
    ("Heavy rain and strong winds are forecast for tomorrow.", "weather"),
    ("Fry the onions in butter, then add salt and simmer the sauce.", "cooking"),
    ("The doctor prescribed antibiotics for the patient's infection.", "medicine"),
)
# The minimum mean probability of the correct answers. Random guessing scores 0.1.
PASS_THRESHOLDS = {LETTERS: 0.7, NAMES: 0.4}


def find_passing_readout(runtime: Runtime) -> str | None:
    """Return the first readout that passes, or None. The result is cached on disk, so later loads skip the check."""
    available_configs = runtime.readout_registry.configs
    candidates = [
        replace(available_configs[readout], calibration=None, linear_probes=None)
        for readout in PASS_THRESHOLDS
        if readout in available_configs
    ]
    model_ids = [readout_config.model_id for readout_config in candidates]
    cache_key = compute_digest([model_ids, _QUESTION.instructions, _TOPICS, CASES, PASS_THRESHOLDS], samples=[])
    if cached_result := readout_check_cache.load_result(cache_key):
        return cached_result.readout
    model_name = runtime.files.name
    log.info("Checking which readout suits %s. This happens once.", model_name)
    passing_readout, is_complete = None, True
    for readout_config in candidates:
        try:
            if _is_passing(runtime, readout_config):
                passing_readout = readout_config.readout
                break
        except RequestError as error:  # --context is too small, which says nothing about the weights
            log.info("The %s readout cannot be checked: %s.", readout_config.readout, error.reason)
            is_complete = False
    if is_complete:
        result = readout_check_cache.ReadoutCheckResult(
            model_name, str(runtime.files.model.absolute()), passing_readout
        )
        readout_check_cache.save_result(cache_key, result)
    return passing_readout


def check_onejev_format(runtime: Runtime) -> None:
    """Run the readout check on a model that gets OneJev's prompt format but is not named OneJev, and log a warning.

    Raises ModelError instead if the check fails and the GGUF file has no `jev.format` key ("untagged").
    """
    model_name, passed = runtime.files.name, find_passing_readout(runtime) is not None
    hint = "pass --format a file with its prompt, --format chat for a general model, or --format onejev to force it"
    failure_message = f"{model_name} is not named OneJev, and fails the readout check with OneJev's prompt"
    if passed:
        log.warning(
            "%s is not named OneJev, but passes the readout check with OneJev's prompt, which is therefore used. "
            "If it was trained on another prompt, pass that as --format; --format onejev silences this warning.",
            model_name,
        )
    elif runtime.detected_format.format_check_reason == "untagged":
        raise ModelError(f"{failure_message}; {hint}")
    else:
        log.warning("%s, which its conversion recorded, so its answers may be noise; %s.", failure_message, hint)


def _is_passing(runtime: Runtime, readout_config: ReadoutConfig) -> bool:
    """Return whether the mean probability on `CASES` reaches the threshold. Stops early once the result is certain."""
    required_total, total = PASS_THRESHOLDS[readout_config.readout] * len(CASES), 0.0
    for case_count, (state, topic) in enumerate(CASES, 1):
        total += compute_correct_probability(runtime, readout_config, state, topic)
        if total >= required_total or total + len(CASES) - case_count < required_total:
            break
    log.info(
        "Readout %s: mean probability %.0f%% for the correct answers of %d easy questions.",
        readout_config.readout,
        100 * total / case_count,
        case_count,
    )
    return total >= required_total


def compute_correct_probability(runtime: Runtime, readout_config: ReadoutConfig, state: str, topic: str) -> float:
    """Return the probability that the model assigns to the correct `topic` of `state`."""
    request_state = RequestState(
        runtime, readout_config, Request(state, (_QUESTION,)), (), debias=1, margin=None, debug=False
    )
    request_state.record_result(runtime.engine.submit(request_state.prompts).result())
    return float(request_state.build_decision("", {}, None).answers[0].exact_probabilities[_TOPICS.index(topic)])
