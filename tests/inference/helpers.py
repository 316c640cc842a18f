"""Debug requests, and reference results computed without cache reuse."""

import numpy as np

from jev_gguf import Decider
from jev_gguf.engine.continuations import Continuations
from jev_gguf.engine.prompt import Prompt


def run_debug_request(decider, body):
    return decider.submit(body, debug=True).result()


def get_label_logits(result):
    """Return the label logits of all questions in a debug response as one flat list."""
    return [logit for logits in result["x_jev"]["label_logits"].values() for logit in logits]


def compute_cold_logits(model, bodies, kernels=None):
    """Return each body's label logits, sending one question per request with the cache disabled."""
    with Decider(model, threads=1, cache_bytes=0, kernels=kernels) as decider:
        return [
            [
                logit
                for item in body["questions"].items()
                for logit in get_label_logits(run_debug_request(decider, body | {"questions": dict([item])}))
            ]
            for body in bodies
        ]


def score_continuations(runtime, prompt, token_ids):
    """Return the per-token log-probabilities of each continuation in `token_ids`, and the engine's result."""
    continuations = Continuations(prompt, token_ids, runtime.engine.limits)
    result = runtime.engine.submit(continuations.prompts).result()
    return continuations.get_log_probs(result.outputs), result


def compute_reference_log_probs(runtime, prompt, continuation):
    """Return the log-probability of each token of `continuation`, using one prompt per token."""
    labels = runtime.compiler.format.labels.tokens
    suffixes = [
        np.append(prompt.suffix, np.array(continuation[:count], np.int64)) for count in range(len(continuation))
    ]
    prompts = [Prompt(prompt.prefix, suffix, prompt.media_chunks, is_warm_up=True) for suffix in suffixes]
    outputs = runtime.engine.submit(prompts).result().outputs
    return [
        output.logits[labels.index(token)] - output.logsumexp
        for output, token in zip(outputs, continuation, strict=True)
    ]
