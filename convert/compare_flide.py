"""Compare jev-gguf with the Flide server on its published prompt formats: python -m convert.compare_flide CHECKPOINT

Requires `flide` and `transformers`. jev-gguf and Flide get the same requests and the same random logits, and must
return the same token ids and probabilities, or both reject the request. CHECKPOINT provides the vocabulary and the chat
template. A format's JSON config references sidecar files that ship with the model's weights, so synthetic ones are
generated here.
"""

import itertools
import json
import logging
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import click
import numpy as np
import transformers
from flide.api.schema import SystemOneRequest
from flide.formats import template
from safetensors.numpy import save_file

from jev_gguf.conversion import convert_checkpoint
from jev_gguf.errors import RequestError
from jev_gguf.formats.base import LETTER_CODES
from jev_gguf.formats.compiler import Compiler, PromptBuilder
from jev_gguf.inference.debias import Rotations
from jev_gguf.inference.pipeline import Pipeline
from jev_gguf.schema import systemone
from jev_gguf.settings import Settings

type Body = dict[str, Any]
# Each question's prompt token ids and option probabilities, or None if the request is rejected.
type Outcome = dict[str, tuple[list[int], list[float]]] | None

STATES = [
    "My parcel is late.\n\nIt was due on Monday. ",
    "",
    None,
    {"order": {"id": 7, "paid": True, "note": None, "total": 12.5}, "é": "a <b> & 'c' \"d\" 漢字 🙂"},
    [{"role": "user", "content": f"message {number}"} for number in range(9)],
    {"prompt": "Sum it up.", "response": "It rained."},
]
QUESTIONS: list[Body] = [
    {"type": "noul", "instructions": "Is it late?"},
    {"type": "noul", "instructions": {"ask": "Is it <| late?"}, "criteria": {"true": "Overdue", "false": ["On time"]}},
    {"type": "noul", "criteria": {"false": "On time"}},
    {"type": "noul"},
    {
        "type": "choice",
        "instructions": "Which?",
        "criteria": {"billing": "Money", "A": None, "none": "", "x": {"a": 1}},
    },
    {"type": "choice", "criteria": {"up": None, "down": None}},
    {"type": "choice", "instructions": "Which?", "criteria": {"only": None}},
    *(
        {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(LETTER_CODES[:n], "it")}
        for n in (11, 27, 255)
    ),
    {"type": "score", "instructions": "How bad?", "criteria": ["Fine", {"level": "bad"}, "Awful"]},
]
BODIES = [{"state": state, "questions": {"q": question}} for state, question in itertools.product(STATES, QUESTIONS)]
BODIES += [{"state": state, "questions": {f"q<{i}>": QUESTIONS[i] for i in (0, 1, 4, 8)}} for state in STATES]


def write_sidecar_files(directory: Path, tokenizer: Any, hidden_size: int) -> None:
    codes = [code for code in LETTER_CODES if len(tokenizer.encode(code, add_special_tokens=False)) == 1][:255]
    token_ids = tokenizer.convert_tokens_to_ids(codes)
    temperatures_by_type = {"choice": 1.3, "noul": 0.7, "score": {"a": 0.1, "b": 0.3}}
    limits = {"max_state_tokens": 6000, "min_state_tokens": 64, "max_prompt_tokens": 8000}
    files = {
        "ajev_lm_config.json": {"temperatures": temperatures_by_type},
        "decider_config.json": {"temperature": 1.9},
        "decision_config.json": {
            "codes": codes,
            "token_ids": token_ids,
            "temperature": 2.2,
            "type_temperatures": temperatures_by_type,
        },
        "quyet_config.json": {"limits": limits, "temperatures": temperatures_by_type},
        "schema_config.json": {"candidate_codes": codes, "candidate_token_ids": token_ids},
        "temperatures.json": {"default": 1.1, "choice": {"a": -0.2, "b": 0.25}},
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    readout_weights = np.random.default_rng(0).normal(size=(len(codes), hidden_size)).astype(np.float32)
    save_file({"weight": readout_weights}, directory / "readout.safetensors")


def run_flide(flide_template: Any, body: Body, logits: Any) -> Outcome:
    request = SystemOneRequest.model_validate(body)
    try:
        plan = flide_template.plan(request)
    except ValueError:
        return None
    outputs = [[[logits[flide_template.row_ids].tolist()]]] * len(plan.suffixes)
    answers = flide_template.finish(request, plan, outputs)[0].answers
    outcome = {}
    for (id, answer), suffix in zip(answers.items(), plan.suffixes, strict=True):
        probabilities = [answer.noul, 1 - answer.noul] if answer.type == "noul" else list(answer.probabilities.values())
        outcome[id] = plan.prefix + suffix, probabilities
    return outcome


def run_jev_gguf(compiler: Compiler, body: Body, logits: Any) -> Outcome:
    request, format = systemone.parse_request(body).request, compiler.format
    calibration, outcome = format.get_calibration(media=False), {}
    try:
        compiler.validate_request(request)
        builder = PromptBuilder(compiler, request, ())
        for question in request.questions:
            rotations = Rotations(question, 1, None, yes_first=format.yes_first)
            ((_, order),) = rotations.iter_next_round(calibration)
            prompt = builder.build_prompt(question, order)
            rotations.record_logits(order, format.compute_option_logits(question, [logits[list(format.labels.tokens)]]))
            probabilities = rotations.compute_probabilities(calibration).tolist()
            outcome[question.id] = [*prompt.prefix, *prompt.suffix], probabilities
    except RequestError:
        return None
    return outcome


def compare_outcomes(reference: Outcome, actual: Outcome) -> str:
    if reference is None or actual is None:
        return "rejected by both" if reference is actual else "DIFFERENT"
    # Flide rounds to 6 decimal places.
    is_equal = all(
        reference[id][0] == actual[id][0] and np.allclose(reference[id][1], actual[id][1], rtol=0, atol=2e-6)
        for id in reference
    )
    return "equal" if is_equal else "DIFFERENT"


@click.command(help=__doc__)
@click.argument("checkpoint", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(checkpoint: Path) -> None:
    logging.disable(logging.WARNING)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    config = json.loads((checkpoint / "config.json").read_bytes())
    config = config.get("text_config", config)
    logits = np.random.default_rng(1).normal(size=config["vocab_size"]).astype(np.float32)
    difference_count = 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        model, _ = convert_checkpoint(checkpoint, directory, "f32", projector=False)
        write_sidecar_files(directory, tokenizer, config["hidden_size"])
        for config_path in sorted(template.KNOWN.glob("*.json")):
            path = shutil.copy(config_path, directory)
            flide_template = template.Template(str(directory), tokenizer, spec=path)
            pipeline = Pipeline(model, Settings(format=path, threads=1))
            compiler = pipeline.runtime.compiler
            counts = Counter(
                compare_outcomes(run_flide(flide_template, body, logits), run_jev_gguf(compiler, body, logits))
                for body in BODIES
            )
            if list(compiler.format.labels.tokens) != flide_template.row_ids:
                counts["DIFFERENT"] += 1
            pipeline.close()
            difference_count += counts["DIFFERENT"]
            click.echo(f"{config_path.stem}: {', '.join(f'{count} {name}' for name, count in sorted(counts.items()))}")
    if difference_count:
        raise click.ClickException(f"{difference_count} comparisons differ")


if __name__ == "__main__":
    main()
