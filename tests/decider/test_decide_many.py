"""`decide_many` and `adecide`: ordering, backpressure, early termination and the progress bar."""

import asyncio
import io
import itertools
import logging
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from jev_gguf import Decider, JevError, RequestError
from jev_gguf.common import progress as progress_module
from jev_gguf.errors import OverloadedError
from tests.helpers import NOUL, encode_image, generate_text, make_test_image, wait_until

# The lengths are unordered, because the engine runs the shortest request first.
STATES = [generate_text(seed, word_count) for seed, word_count in enumerate([60, 1, 20, 3])]


@pytest.fixture(scope="module")
def small_queue_decider(model_dir):
    with Decider(model_dir, threads=1, max_queue=2) as decider:
        yield decider


@pytest.fixture(scope="module")
def expected_results(decider):
    return [decider.decide(state, NOUL) for state in STATES]


@pytest.fixture
def blocked_requests(decider, monkeypatch):
    """The in-flight requests of `decider` whose state is "blocked", which are never answered."""
    original_decide, requests = decider.pipeline.decide, []

    async def decide_or_block(request, build_response, **options):
        if request.state != "blocked":
            return await original_decide(request, build_response, **options)
        requests.append(request)
        try:
            await asyncio.Event().wait()
        finally:
            requests.pop()

    monkeypatch.setattr(decider.pipeline, "decide", decide_or_block)
    return requests


@pytest.mark.parametrize("container_type", [list, iter, np.array, pd.Series, pd.Index])
def test_decide_many_preserves_order(decider, container_type):
    states = [f"{container_type.__name__} {state}" for state in STATES]  # not yet in the cache
    assert list(decider.decide_many(container_type(states), NOUL)) == [decider.decide(state, NOUL) for state in states]


def test_decide_many_handles_mixed_type_table_with_small_queue(small_queue_decider):
    count = 6
    table = pd.DataFrame(
        {
            "n": range(count),
            "share": np.float32([0.1, np.nan] * (count // 2)),
            "text": ["late", None, "lost"] * (count // 3),
            7: pd.to_datetime([None, "2024-05-06"] * (count // 2)),
        },
        index=range(count, 0, -1),
    )
    rows = [
        {"n": index, "share": [0.1, None][index % 2], "text": ["late", None, "lost"][index % 3]}
        | {"7": [None, "2024-05-06T00:00:00"][index % 2]}
        for index in range(count)
    ]
    assert list(small_queue_decider.decide_many(table, NOUL)) == [small_queue_decider.decide(row, NOUL) for row in rows]


@pytest.mark.parametrize(
    "iter_rows",
    [pd.DataFrame.iterrows, lambda table: table.itertuples(index=False), lambda table: table.to_dict("records")],
)
def test_decide_many_accepts_each_pandas_row_iterator(decider, iter_rows):
    table = pd.DataFrame({"text": ["late", None], "n": [1, 2]}, index=[1000, 2000])
    json_rows = [{"text": "late", "n": 1}, {"text": None, "n": 2}]
    assert list(decider.decide_many(iter_rows(table), NOUL)) == [decider.decide(row, NOUL) for row in json_rows]


def test_decide_many_bounds_read_ahead(decider, blocked_requests):
    counter = itertools.count()
    results = decider.decide_many((generate_text(99, 200) if index == 1 else "blocked" for index in counter), NOUL)
    assert next(counter) == 0
    assert next(results) == decider.decide(generate_text(99, 200), NOUL)
    assert next(counter) <= 33
    results.close()
    wait_until(lambda: not blocked_requests, 10)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError, RequestError])
def test_decide_many_propagates_iterator_error_and_cancels_requests(decider, blocked_requests, error):
    def generate_states():
        yield from ["blocked"] * 3
        wait_until(lambda: len(blocked_requests) == 3, 10)
        raise error("raised by the iterator")

    with pytest.raises(error, match=r"^raised by the iterator"):
        next(decider.decide_many(generate_states(), NOUL, return_exceptions=True))
    wait_until(lambda: not blocked_requests, 10)


def test_decide_many_shares_small_queue_across_threads_and_nested_calls(small_queue_decider, expected_results):
    def run_batch(_):
        results = small_queue_decider.decide_many(STATES * 3, NOUL)
        return [result for result in results if small_queue_decider.decide("late", NOUL)]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run_batch, range(6))) == [expected_results * 3] * 6


def test_submit_fails_when_queue_is_full(small_queue_decider):
    futures = [small_queue_decider.submit({"state": generate_text(seed, 4000), "questions": NOUL}) for seed in range(3)]
    assert "2 requests are waiting" in str(futures[2].exception())
    for future in futures:
        future.cancel()


def test_decide_many_retries_overloaded_item(decider, expected_results, monkeypatch):
    original_decide, errors = decider.pipeline.decide, [OverloadedError("no memory")]

    async def decide_or_fail_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return await original_decide(*arguments, **options)

    monkeypatch.setattr(decider.pipeline, "decide", decide_or_fail_once)
    assert list(decider.decide_many(STATES, NOUL)) == expected_results


def test_decide_many_reports_invalid_item_after_preceding_results(decider, expected_results):
    states = [*STATES[:2], {"a": object()}, "7" * 200_000, STATES[2]]
    results = decider.decide_many(states, NOUL)
    assert [next(results), next(results)] == expected_results[:2]
    with pytest.raises(RequestError, match=r"^states\.2\.state\.a: "):
        next(results)
    *leading_results, type_error, length_error, last_result = decider.decide_many(states, NOUL, return_exceptions=True)
    assert [*leading_results, last_result] == expected_results[:3]
    assert type_error.param == "states.2.state.a"
    assert (length_error.param, length_error.code) == ("states.3.state", "max_tokens_exceeded")


@pytest.mark.parametrize(
    "states, questions, options, param",
    [
        ("late", NOUL, {}, "states"),
        (b"late", NOUL, {}, "states"),
        ({"text": "late"}, NOUL, {}, "states"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), NOUL, {}, "states"),
        ([], {"q": {"type": "choice"}}, {}, "questions.q.criteria"),
        ([], {}, {}, "questions"),
        ([], NOUL, {"debias": 0}, "debias"),
    ],
)
def test_decide_many_validates_arguments_eagerly(decider, states, questions, options, param):
    with pytest.raises(RequestError) as error_info:
        decider.decide_many(states, questions, **options)
    assert error_info.value.param == param


def test_decide_many_error_explains_missing_questions(decider):
    with pytest.raises(RequestError, match=r"^states\.0: .*pass them to decide_many"):
        next(decider.decide_many(STATES))


def test_decide_many_raises_after_close_despite_return_exceptions(llama_dir):
    with Decider(llama_dir, threads=1) as decider:
        results = decider.decide_many(STATES, NOUL, return_exceptions=True)
    with pytest.raises(JevError, match="closed"):
        next(results)


def test_decide_many_copies_items_that_generator_mutates(decider):
    def generate_bodies():
        body = {"state": {"seen": []}, "questions": {"q": {"type": "noul", "instructions": ["Is it"]}}}
        for seed in range(3):
            body["state"]["seen"].append(seed)
            body["questions"]["q"]["instructions"].append(str(seed))
            with Image.open(io.BytesIO(encode_image(make_test_image(seed)))) as image:
                body["images"] = [image]
                yield body
                image.close()

    sequential_results = [decider.submit(body).result() for body in generate_bodies()]
    assert list(decider.decide_many(generate_bodies())) == sequential_results


def test_decide_many_reports_corrupt_image_as_invalid_item(decider):
    image = Image.open(io.BytesIO(encode_image(make_test_image(1))[:-200]))
    with pytest.raises(RequestError, match=r"^states\.0\.images\.0: is a corrupt"):
        next(decider.decide_many([{"images": [image], "questions": NOUL}]))


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True

    def get_visible_lines(self):
        """Return the visible lines, after applying carriage returns."""
        visible_lines = []
        for line in self.getvalue().split("\n"):
            text = ""
            for part in line.split("\r"):
                text = part + text[len(part) :]
            visible_lines.append(text.rstrip())
        return visible_lines


@pytest.mark.parametrize("container_type, count_pattern", [(list, r"100%.* 4/4 "), (iter, "4row ")])
def test_progress_bar_stays_below_printed_output(decider, monkeypatch, container_type, count_pattern):
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
    for index, _ in enumerate(decider.decide_many(container_type(STATES), NOUL)):
        print(index, file=terminal)
    *printed, bar, _ = terminal.get_visible_lines()
    assert printed == ["0", "1", "2", "3"]
    assert re.match(f"Deciding: {count_pattern}", bar)


@pytest.mark.parametrize(
    "stream, progress, is_visible", [(io.StringIO, None, 0), (io.StringIO, True, 1), (FakeTerminal, False, 0)]
)
def test_progress_bar_follows_progress_argument(decider, monkeypatch, stream, progress, is_visible):
    monkeypatch.setattr(sys, "stderr", stream())
    list(decider.decide_many(STATES, NOUL, progress=progress))
    assert bool(sys.stderr.getvalue()) == is_visible


def test_progress_bar_is_shown_in_notebook(decider, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    list(decider.decide_many(STATES, NOUL))
    assert "4/4" in sys.stderr.getvalue()


@pytest.mark.parametrize(
    "options, steps, status",
    [
        ({}, [0.1, 0.3, 1.0], "Copying: 100%"),
        ({"row_count": 3, "initial": 1}, [2, 3], r"3/3 rows, \S+ rows/s, 0:00:00 left"),
    ],
)
def test_cli_progress_bar_uses_one_line_and_logs_nothing(monkeypatch, caplog, options, steps, status):
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
    with caplog.at_level(logging.INFO, "jev_gguf"), progress_module.track_progress("Copying", **options) as report:
        for step in steps:
            report(step)
    bar, _ = terminal.get_visible_lines()
    assert re.fullmatch(rf"\|\S+\| {status}", bar)
    assert not caplog.records


def test_adecide_waits_for_queue_slot_on_any_loop(small_queue_decider, expected_results):
    async def gather_results(states):
        return await asyncio.gather(*(small_queue_decider.adecide(state, NOUL) for state in states))

    for repeats in (1, 10):
        assert asyncio.run(gather_results(STATES * repeats)) == expected_results * repeats


def test_adecide_cancellation_stops_request(decider, blocked_requests):
    async def start_and_cancel():
        task = asyncio.create_task(decider.adecide("blocked", NOUL))
        await asyncio.to_thread(wait_until, lambda: blocked_requests, 10)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: not blocked_requests, 10)

    asyncio.run(start_and_cancel())


def test_adecide_accepts_same_arguments_as_decide(decider):
    arguments = {"state": {"n": np.int64(1)}, "questions": NOUL, "images": [make_test_image(1)], "debias": 2}
    assert asyncio.run(decider.adecide(**arguments)) == decider.decide(**arguments)
    with pytest.raises(RequestError, match=r"^state: "):
        asyncio.run(decider.adecide(object(), NOUL))
