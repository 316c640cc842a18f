import gc
import logging
import os
import subprocess
import sys
import threading
import typing
from concurrent.futures import Future

import pytest

import jev_gguf
from jev_gguf import AnswerDict, Decider, JevError, ModelError, RequestError, ResultDict
from jev_gguf.api.response_schemas import DecisionResponse
from jev_gguf.inference import engine_factory
from tests.helpers import EDGE_CASE_DIRECTORY, NOUL, encode_image, generate_text, make_test_image, wait_until

QUESTIONS = {
    "late": {"type": "noul", "instructions": "Is it late?"},
    "team": {"type": "choice", "instructions": "Who?", "criteria": ["billing", "shipping"]},
    "mood": {"type": "score", "criteria": ["calm", "angry"]},
}


def test_package_exports_public_names():
    assert {name: getattr(jev_gguf, name).__name__ for name in jev_gguf.__all__} == {
        name: name for name in ("AnswerDict", "Decider", "JevError", "ModelError", "RequestError", "ResultDict")
    }


def test_decide_accepts_image_as_bytes_path_or_pillow_image(decider, tmp_path):
    image = make_test_image(1)
    (path := tmp_path / "a.png").write_bytes(encode_image(image))
    answers = [decider.decide("", NOUL, images=[source])["answers"] for source in (image, encode_image(image), path)]
    assert answers[0] == answers[1] == answers[2] != decider.decide("", NOUL)["answers"]


@pytest.mark.parametrize("state", [object(), float("inf"), b"bytes"])
def test_decide_rejects_non_json_state(decider, state):
    with pytest.raises(RequestError, match=r"^state: "):
        decider.decide(state, NOUL)


def test_decider_rejects_unknown_keyword_argument(decider, model_dir):
    with pytest.raises(TypeError, match="image"):
        decider.decide("", NOUL, image=make_test_image(1))
    with pytest.raises(TypeError, match="treads"):
        Decider(model_dir, treads=1)


@pytest.mark.parametrize("settings", [{"threads": 0}, {"policy": "fast"}, {"context": -1}, {"media_hosts": "a.test"}])
def test_decider_error_names_invalid_setting(model_dir, settings):
    with pytest.raises(JevError, match=next(iter(settings))):
        Decider(model_dir, **settings)


def test_close_fails_pending_and_later_requests(model_dir):
    with Decider(model_dir, threads=1) as decider:
        future = decider.submit({"state": generate_text(0, 4000), "questions": NOUL})
    for attempt in (future.result, lambda: decider.decide("", NOUL)):
        with pytest.raises(JevError, match="closed"):
            attempt()


@pytest.mark.parametrize("method", ["decide", "submit"])
def test_callbacks_can_block_on_other_requests(decider, method):
    nested_futures, caller = [Future() for _ in range(10)], threading.current_thread()
    barrier = threading.Barrier(len(nested_futures), timeout=60)

    def run_nested_request(nested_future):
        assert threading.current_thread() is not caller
        barrier.wait()
        if method == "decide":
            nested_future.set_result(decider.decide("late", NOUL))
        else:
            nested_future.set_result(decider.submit({"state": "late", "questions": NOUL}).result())

    for index, nested_future in enumerate(nested_futures):
        future = decider.submit({"state": f"{method} {generate_text(7, 300)} {index}", "questions": NOUL})
        future.add_done_callback(lambda _, nested_future=nested_future: run_nested_request(nested_future))
    results = [nested_future.result(60) for nested_future in nested_futures]
    assert results == [decider.decide("late", NOUL)] * len(nested_futures)


@pytest.mark.parametrize("in_cycle", [False, True])
def test_unreferenced_decider_is_freed_while_results_are_referenced(llama_dir, in_cycle):
    initial_threads = set(threading.enumerate())
    decider = Decider(llama_dir, threads=1)
    engine, future = decider.pipeline.runtime.engine, decider.submit({"state": "late", "questions": NOUL})
    future.result()
    decider.cycle = decider if in_cycle else None
    del decider

    def is_freed():
        if in_cycle:
            gc.collect()
        return engine.stop_reason and set(threading.enumerate()) <= initial_threads

    wait_until(is_freed, 30)
    assert future.result()["answers"]


def test_unreferenced_decider_finishes_pending_requests(llama_dir):
    decider = Decider(llama_dir, threads=1)
    engine = decider.pipeline.runtime.engine
    future = decider.submit({"state": generate_text(0, 500), "questions": NOUL})
    del decider
    assert future.result(60)["answers"]
    wait_until(lambda: engine.stop_reason, 30)


def test_decide_does_not_hang_after_main_thread_exits(model_dir):
    program = f"""
import threading, jev_gguf
decider = jev_gguf.Decider({str(model_dir)!r}, threads=1)
threading.Thread(target=lambda: (threading.main_thread().join(), decider.decide("late", {NOUL!r}))).start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60).returncode == 0


def test_decide_accepts_max_length_prompt_and_rejects_one_more_token(model_dir):
    with Decider(model_dir, threads=1, context=512) as decider:
        max_state_tokens = 512 - decider.decide("7", NOUL)["usage"]["input_tokens"] + 1
        assert decider.decide("7" * max_state_tokens, NOUL)["usage"]["input_tokens"] == 512
        with pytest.raises(RequestError, match=r"513 .* limit is 512") as error_info:
            decider.decide("7" * (max_state_tokens + 1), NOUL)
    assert (error_info.value.param, error_info.value.code) == ("state", "max_tokens_exceeded")


def test_text_model_rejects_media(llama_dir):
    with Decider(llama_dir, threads=1) as decider, pytest.raises(RequestError, match="text only"):
        decider.decide("", NOUL, images=[make_test_image(1)])


def test_load_retries_with_smaller_placement_after_allocation_failure(model_dir, monkeypatch, caplog):
    runner_class = engine_factory.LlamaRunner

    def create_limited_runner(model, placement, *arguments, **options):
        if placement.n_ctx > 8192:
            raise MemoryError("failed to allocate the KV cache")
        return runner_class(model, placement, *arguments, **options)

    monkeypatch.setattr(engine_factory, "LlamaRunner", create_limited_runner)
    with caplog.at_level(logging.WARNING), Decider(model_dir, threads=1) as decider:
        assert decider.pipeline.runtime.compiler.max_tokens == 8192
    assert "retrying with a smaller placement" in caplog.text
    with pytest.raises(ModelError, match="--context"):
        Decider(model_dir, context=16384)


def test_load_warns_about_low_label_probability_mass(llama_dir, caplog):
    with caplog.at_level(logging.WARNING), Decider(llama_dir, threads=1):
        assert "may be noise" in caplog.text


FORK_SCRIPT = """
import multiprocessing, pathlib, sys
from jev_gguf import Decider, JevError

questions = {"q": {"type": "noul"}}
decider = Decider(sys.argv[1], threads=1)
decider.decide("", questions, videos=[pathlib.Path(sys.argv[2])])  # must leave no thread that blocks a fork

def run_decision(state):
    return decider.decide(state, questions)

with multiprocessing.get_context("fork").Pool(1) as pool:
    for function in (run_decision, decider.decide):  # inherited, and pickled
        try:
            pool.apply_async(function, [""]).get(60)
        except JevError as error:
            print(error)
"""


@pytest.mark.skipif(os.name == "nt", reason="has no fork")
def test_decider_raises_in_another_process(model_dir):
    command = [sys.executable, "-c", FORK_SCRIPT, model_dir, EDGE_CASE_DIRECTORY / "disc.avi"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout.count("one in each process") == 2, result.stderr


def test_typed_dicts_match_actual_results(decider):
    result = decider.decide("late", QUESTIONS, videos=[EDGE_CASE_DIRECTORY / "disc.avi"], debug=True)
    assert type(result) is dict
    assert ResultDict.__required_keys__ | {"x_media", "x_jev"} <= result.keys() <= ResultDict.__annotations__.keys()
    assert ResultDict.__optional_keys__ == {name for name in DecisionResponse.model_fields if name.startswith("x_")}
    merged = {key: value for answer in result["answers"].values() for key, value in answer.items()}
    assert merged.keys() == AnswerDict.__annotations__.keys()

    def assert_matches_type(value, hint):
        kind = typing.get_origin(hint) or hint
        if typing.is_typeddict(hint):
            for key, item in value.items():
                assert_matches_type(item, typing.get_type_hints(hint)[key])
        elif kind is typing.Literal:
            assert value in typing.get_args(hint)
        elif kind is not typing.Any:
            assert type(value) is kind
            for item in value.values() if kind is dict else value if kind is list else ():
                assert_matches_type(item, typing.get_args(hint)[-1])

    assert_matches_type(result, ResultDict)


def test_package_import_loads_no_heavy_dependencies():
    program = "import sys, jev_gguf; print({'numpy', 'pydantic', 'pandas', 'PIL', 'tqdm'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
