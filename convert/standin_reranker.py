"""Qwen3 rerankers with seeded random weights, in each published checkpoint layout.

To regenerate their reference scores: python -m convert.standin_reranker > tests/data/rerankers.json
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import click

from convert.random_model_tokenizer import build_tokenizer
from convert.random_weights import Config, WeightSpec, iter_text_weights, write_safetensors
from jev_gguf.conversion.vocabulary import PRE_TOKENIZER_PATTERNS

# Variant -> directory name. The converter infers from that name that a checkpoint uses Qwen3-Reranker's prompt format.
VARIANTS = {
    "tied": "Qwen3-Reranker-tiny",
    "untied": "Qwen3-Reranker-untied",
    "classifier": "Qwen3-Reranker-tiny-seq-cls",
    "two labels": "Qwen3-Reranker-two-labels",
    "cross-encoder": "tuned",
    "chat": "Qwen3-tiny",
}
QUERY = "How do I get my money back?"
INSTRUCTION = "Find the page that says what to do"
DOCUMENTS = (
    "Parcels leave our depot at noon.",
    "Refunds reach your card within five days.",
    "",
    "  Spaces, {query} and\n\nlines. ",
    "Rückerstattung: 五天, 12345 €",
    "The door of the depot is shut on Sundays. " * 12,
)
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_PAIR_TEMPLATE = (
    "{% macro said(role) %}{{ messages | selectattr('role', 'eq', role) | join(attribute='content') }}{% endmacro %}"
    "{{ '<|im_start|>user\\n<Instruct>: ' + said('system') + '\\n<Query>: ' + said('query') }}"
    "{{ '\\nPassage: ' + said('document') + '<|im_end|>\\n' }}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_LOGIT_SCORE_CLASS_PATH = "sentence_transformers.cross_encoder.modules.logit_score.LogitScore"


def write_reranker(parent: Path, variant: str) -> Path:
    """Write the checkpoint to a new subdirectory of `parent`, and return its path."""
    words = ["no", "Query", "Document", *DOCUMENTS[-1].replace(".", "").split()]
    tokenizer = build_tokenizer(words, 0, is_llama=False)
    tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = PRE_TOKENIZER_PATTERNS["qwen2"]
    token_ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    config = _build_config(variant, token_ids)
    hidden_size = config["hidden_size"]
    weights = list(iter_text_weights(config))
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.self_attn"
        weights += [WeightSpec(f"{prefix}.{role}_norm.weight", (config["head_dim"],), 0.1, 1.2) for role in "qk"]
    if variant in ("classifier", "two labels"):
        label_count = 1 if variant == "classifier" else 2
        weights.append(WeightSpec("score.weight", (label_count, hidden_size), 2 / hidden_size**0.5))
    files: dict[str, Any] = {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "chat_template": _PAIR_TEMPLATE if variant == "cross-encoder" else _CHAT_TEMPLATE,
        },
    }
    if variant == "cross-encoder":
        files |= _build_cross_encoder_files(token_ids)
    output_directory = parent / VARIANTS[variant]
    for name, content in files.items():
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / name).write_text(json.dumps(content))
    write_safetensors(output_directory / "model.safetensors", weights, 0)
    return output_directory


def _build_config(variant: str, token_ids: dict[str, int]) -> Config:
    task = "SequenceClassification" if variant in ("classifier", "two labels") else "CausalLM"
    return {
        "architectures": [f"Qwen3For{task}"],
        "model_type": "qwen3",
        "vocab_size": len(token_ids),
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": variant != "untied",
        "pad_token_id": token_ids["<|endoftext|>"],
        **({"id2label": {"0": "LABEL_0"}} if variant == "classifier" else {}),
    }


def _build_cross_encoder_files(token_ids: dict[str, int]) -> dict[str, Any]:
    """Return the files that sentence-transformers saves for a custom default instruction and true/false tokens."""
    output = {"method": "forward", "method_output_name": "logits"}
    return {
        "modules.json": [
            {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"},
            {"idx": 1, "name": "1", "path": "1_LogitScore", "type": _LOGIT_SCORE_CLASS_PATH},
        ],
        "1_LogitScore/config.json": {"true_token_id": token_ids["true"], "false_token_id": token_ids["false"]},
        "config_sentence_transformers.json": {
            "model_type": "CrossEncoder",
            "prompts": {"query": "Find the answer"},
            "default_prompt_name": "query",
        },
        "sentence_bert_config.json": {
            "transformer_task": "text-generation",
            "modality_config": {"text": output, "message": output | {"format": "flat"}},
            "module_output_name": "causal_logits",
            "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        },
    }


def compute_reference_scores(directory: Path, variant: str, instruction: str | None) -> list[float]:
    """Score `DOCUMENTS` with transformers and the prompt from Qwen's model card, or with sentence-transformers."""
    import torch
    import transformers

    if variant == "cross-encoder":
        from sentence_transformers import CrossEncoder

        encoder = CrossEncoder(str(directory), device="cpu", model_kwargs={"dtype": torch.float32})
        pairs = [(QUERY, document) for document in DOCUMENTS]
        return list(encoder.predict(pairs, prompt=instruction, activation_fn=torch.nn.Sigmoid()).tolist())
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(directory)
    architecture = json.loads((directory / "config.json").read_bytes())["architectures"][0]
    model = getattr(transformers, architecture).from_pretrained(directory, dtype=torch.float32)
    instruction = instruction or "Given a web search query, retrieve relevant passages that answer the query"
    scores = []
    for document in DOCUMENTS:
        prompt = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
            'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
            f"<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}"
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        with torch.no_grad():
            logits = model(**tokenizer(prompt, return_tensors="pt")).logits[0]
        if architecture.endswith("CausalLM"):
            logits = logits[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])]
        scores.append(float(logits.sigmoid()[0] if len(logits) == 1 else logits.softmax(0)[1]))
    return scores


@click.command(help="Print the rerankers' reference scores as JSON. Needs torch and sentence-transformers.")
def main() -> None:
    scores = {}
    with tempfile.TemporaryDirectory() as parent:
        for variant in [variant for variant in VARIANTS if variant != "chat"]:
            directory = write_reranker(Path(parent), variant)
            scores[variant] = {
                "default": compute_reference_scores(directory, variant, None),
                "instructed": compute_reference_scores(directory, variant, INSTRUCTION),
            }
    click.echo(json.dumps(scores, indent=1))


if __name__ == "__main__":
    main()
