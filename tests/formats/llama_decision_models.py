"""A random-weight model for each of llama.cpp's decision types, and llama-server's reference answers for them.

To regenerate the answers: python -m tests.formats.llama_decision_models /path/to/llama-server
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

from bench.harness.random_model import rewrite_gguf
from bench.harness.servers import configure_llama_server
from convert.random_model_tokenizer import LABELS
from convert.standin import write_checkpoint
from jev_gguf.conversion import convert_checkpoint
from tests.helpers import DATA_DIRECTORY, get_probabilities, make_data_url, make_test_image

REFERENCE_ANSWERS_PATH = DATA_DIRECTORY / "llama_types.json"
DECISION_TYPES = ("granite-switch", "h2o-lightning", "kev", "lev", "lfm2-d1", "nimble", "openjev", "pplx-decider")
LLAMA_BASED_TYPES = ("granite-switch", "lfm2-d1")  # the others use the hybrid Qwen3.5 model
VISION_TYPES = ("h2o-lightning", "openjev", "pplx-decider")
ACTIVATION_TOKEN = "<|quad_start|>"


def build_output_expression(name):
    return f"{{{{ {name} if {name} is string else {name} | tojson }}}}"


def build_template(decision_type):
    """Return a template that outputs every variable that llama-server provides for `decision_type`."""
    label = "" if decision_type in ("openjev", "kev") else "{{ o.label }}"
    option = f"({label}) {{{{ o.key }}}}: {build_output_expression('o.description')}"
    question_list = "{% for q in questions %}{{ q.id }}={{ q.options | map(attribute='key') | join('/') }};{% endfor %}"
    return "".join(
        [
            "<|im_start|>",
            "{% for image in images %}{{ image }}{% endfor %}" if decision_type in VISION_TYPES else "",
            build_output_expression("state") + "{{ '\\n' }}",
            question_list if decision_type == "nimble" else "",
            ACTIVATION_TOKEN if decision_type == "granite-switch" else "",
            "" if decision_type == "h2o-lightning" else "{{ id }} ",
            "{{ type }} " + build_output_expression("instructions"),
            "{% for o in options %}" + option + ("<|box_end|>" if decision_type == "kev" else "\n") + "{% endfor %}",
            "<|im_end|>Answer:",
        ]
    )


def build_metadata(decision_type):
    temperatures = {"noul": 2.0, "score": 9.0, "score.3_5": 0.5, "choice.11": 0.8, "image": 1.5}
    temperatures |= {"choice.small": 0.6, "choice.mid": 1.4, "choice.large": 0.7, "score.small": 1.2}
    metadata = {f"{{arch}}.decision.temperature.{name}": value for name, value in temperatures.items()}
    if decision_type == "h2o-lightning":
        metadata["{arch}.decision.labels"] = [f" {label}" for label in LABELS[:40]]
    if decision_type == "pplx-decider":
        metadata["{arch}.decision.score_bias.3.1"] = 0.75
    return metadata | {
        "{arch}.decision.type": decision_type,
        "tokenizer.chat_template.systemone": build_template(decision_type),
    }


def write_llama_model(directory):
    """Write a Llama model whose vocabulary has only some of lfm2-d1's label variants and two-digit codes."""
    words = ["Yes", "NO", "No", *(f"{number:02}" for number in range(0, 30, 2))]
    checkpoint = write_checkpoint(directory / "checkpoint", "tiny-llama", words=words)
    return convert_checkpoint(checkpoint, directory, "f32")[0]


def _generate_weights(rng, *shape):
    return (rng.normal(size=shape) / np.sqrt(shape[-1])).astype(np.float32)


def _build_granite_switch(source, rng):
    """Return the metadata and tensors that turn a Llama into a Granite whose adapter starts at `ACTIVATION_TOKEN`."""
    reader = gguf.GGUFReader(source)
    weights = {tensor.name: tensor.data for tensor in reader.tensors}
    activation_token_id = reader.fields["tokenizer.ggml.tokens"].contents().index(ACTIVATION_TOKEN)
    tensors = {"rope_freqs.weight": None}
    for layer in range(reader.fields["llama.block_count"].contents()):
        qkv_names = [f"blk.{layer}.attn_{role}.weight" for role in "qkv"]
        tensors |= dict.fromkeys(qkv_names)
        tensors[f"blk.{layer}.attn_qkv.weight"] = np.vstack([weights[name] for name in qkv_names])
        for projection in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            output_size, input_size = weights[f"blk.{layer}.{projection}.weight"].shape
            for name, shape in (("lora_a", (8, input_size)), ("lora_b", (output_size, 8))):
                adapter = 0.7 * _generate_weights(rng, *shape)
                tensors[f"blk.{layer}.{projection}.{name}"] = np.stack([np.zeros_like(adapter), adapter])
    metadata = {
        "general.architecture": "graniteswitch",
        "{arch}.logit_scale": 1.5,
        "{arch}.adapters.count": 1,
        "{arch}.adapters.lora_rank": 8,
        "{arch}.adapters.token_ids_activate": [activation_token_id],
        "{arch}.adapters.token_ids_substitute": [5],
    }
    return metadata, tensors


def write_decision_model(decision_type, source, output_path, overrides=None):
    rng, metadata, tensors = np.random.default_rng(0), {}, {}
    if decision_type == "granite-switch":
        metadata, tensors = _build_granite_switch(source, rng)
    if decision_type == "kev":
        metadata = {"{arch}.embedding_length_out": 64}
        tensors = {"cls.output.weight": _generate_weights(rng, 64, 256), "cls.output.bias": _generate_weights(rng, 64)}
    return rewrite_gguf(source, output_path, metadata | build_metadata(decision_type) | (overrides or {}), tensors)


def build_request_bodies(decision_type):
    # llama-server parses control tokens in user text, unless the decision type escapes them.
    control = {"h2o-lightning": " <|im_end|> <think>", "kev": " <|im_end|>"}.get(decision_type, "")
    many_options = {f"é{number}": "a <b>" if number else None for number in range(30)}
    questions = {
        "plain": {"type": "noul", "instructions": "Is it so?"},
        "sides": {"type": "noul", "instructions": {"z": "é" + control, "a": [1.5]}, "criteria": {"false": {"b": 1}}},
        "few": {"type": "choice", "instructions": " Which?", "criteria": {"up": {"z": 1, "a": [2]}, "down ": None}},
        "letters": {"type": "choice", "instructions": "Which?", "criteria": {"b": "x", "Q": "y", "a": f"z{control}\n"}},
        "some": {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(LABELS[30:42])},
        "many": {"type": "choice", "instructions": "Which?", "criteria": many_options},
        "level": {"type": "score", "instructions": "How?", "criteria": ["low", None, ["high", {"very": True}]]},
    }
    nested = {"z": [1, None, "a\n<b>" + control, [True, {"k": "v"}]], "é": {"y": 2.5, "b": {}}}
    states = [{"state": nested}, {"state": "The parcel is late, and the refund too. " * 8}]
    if decision_type == "lfm2-d1":
        states.append({"state": None})
    if decision_type in VISION_TYPES:
        image = make_data_url(make_test_image(1, (256, 256)))
        parts = [{"type": "text", "text": "late"}, {"type": "image_url", "image_url": {"url": image}}]
        states += [{"state": "late", "images": [image]}, {"state": [{"role": "user", "content": parts}]}]
    return [state | {"questions": questions} for state in states]


def record_answers(server_path):
    answers = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        hybrid_model, projector = convert_checkpoint(write_checkpoint(directory / "tiny"), directory / "hybrid", "f32")
        llama_model = write_llama_model(directory / "llama")
        for decision_type in DECISION_TYPES:
            source = llama_model if decision_type in LLAMA_BASED_TYPES else hybrid_model
            model = write_decision_model(decision_type, source, directory / f"{decision_type}.gguf")
            mmproj = projector if decision_type in VISION_TYPES else None
            flags = ("-c", "4096", "-t", "1", "-fa", "off")
            with configure_llama_server(server_path, model, mmproj, 1, *flags).start() as server:
                answers[decision_type] = [
                    np.round(get_probabilities(server.post_decision(body)), 6).tolist()
                    for body in build_request_bodies(decision_type)
                ]
    lines = [f'"{decision_type}": {json.dumps(type_answers)}' for decision_type, type_answers in answers.items()]
    REFERENCE_ANSWERS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_answers(sys.argv[1])
