"""Thread count changes and OpenMP thread lifetimes, with the real llama.cpp."""

import contextlib
import itertools
import sys
import threading

import llama_cpp
import psutil
import pytest
from llama_cpp import mtmd_cpp
from llama_cpp.llama_cpp import _lib as libllama

from bench.harness.workloads import RequestGenerator
from jev_gguf import Decider
from jev_gguf.llama.kernels.build import is_supported_platform
from jev_gguf.llama.threads import ThreadController
from tests.helpers import NOUL, make_test_image, wait_until
from tests.inference.helpers import compute_cold_logits, get_label_logits, run_debug_request


@pytest.mark.skipif(not is_supported_platform(), reason="the thread count is fixed on other platforms")
@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("quant", ["q8_0", "q4_k_m"])
def test_logits_are_bit_identical_when_thread_count_changes_between_passes(
    word_token_models, monkeypatch, quant, kernels
):
    counts = itertools.cycle([1, 3, 2])
    monkeypatch.setattr(ThreadController, "measure_pass", lambda _: contextlib.nullcontext(next(counts)))
    generator = RequestGenerator(4)
    bodies = [generator.make_text_request(generator.generate_text(words), 3) for words in (5, 300)]
    with Decider(word_token_models[quant], threads=3, kernels=kernels) as decider:
        actual, thread_counts = [], set()
        for body in bodies:
            actual.append(get_label_logits(run_debug_request(decider, body)))
            thread_counts.add(llama_cpp.llama_n_threads_batch(decider.pipeline.runtime.runner._context))
    assert thread_counts - {3}
    assert actual == compute_cold_logits(word_token_models[quant], bodies, kernels)


def get_native_thread_ids():
    """Return the ids of this process's threads that Python did not start."""
    thread_ids = {thread.id for thread in psutil.Process().threads()}
    return thread_ids - {thread.native_id for thread in threading.enumerate()}


@pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(libllama, "omp_pause_resource_all"), reason="needs Linux and OpenMP 5"
)
def test_vision_encoder_releases_openmp_threads_after_encoding(model_dir, monkeypatch):
    encode_chunk, encoder_thread_ids = mtmd_cpp.mtmd_encode_chunk, set()

    def encode_and_record_threads(*arguments):
        previous_thread_ids = get_native_thread_ids()
        status = encode_chunk(*arguments)
        encoder_thread_ids.update(get_native_thread_ids() - previous_thread_ids)
        return status

    monkeypatch.setattr(mtmd_cpp, "mtmd_encode_chunk", encode_and_record_threads)
    # With a fixed thread count, the text request starts all of the text model's workers before the image is encoded.
    monkeypatch.setattr(ThreadController, "measure_pass", lambda _: contextlib.nullcontext(4))
    with Decider(model_dir, threads=4) as decider:
        run_debug_request(decider, {"state": "late", "questions": NOUL})
        run_debug_request(decider, {"images": [make_test_image(24)], "questions": NOUL})
        assert len(encoder_thread_ids) >= 3  # the calling thread is the fourth
        # Checked before the model is closed, because closing it also terminates the workers.
        wait_until(lambda: encoder_thread_ids.isdisjoint(get_native_thread_ids()))
