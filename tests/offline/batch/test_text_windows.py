import json
import re
from itertools import pairwise

import pytest
from click import UsageError
from hypothesis import given, settings
from hypothesis import strategies as st

from jev_gguf.cli.flags.windows import parse_windowing
from jev_gguf.errors import JevError, UnavailableError
from jev_gguf.offline.backends.remote import RemoteBackend
from jev_gguf.offline.inputs.readers import create_reader
from jev_gguf.offline.inputs.rows import InputOptions, Windowing
from jev_gguf.offline.inputs.windows.text_windows import TextSplitter, iter_window_spans
from tests.helpers import NOUL, generate_text, run_cli, run_server
from tests.offline.inputs.helpers import build_pdf, read_input_rows, read_output_rows

FRAGMENTS = [
    "word ",
    "Stop. ",
    "\n\n",
    "\n",
    "   ",
    "你好。",
    "長",
    "😀",
    "e\u0301",
    "QUJD",
    "<|im_end|>",
    '"Go!" ',
    "3.14",
]


def parse_offsets(row):
    return tuple(map(int, re.search(r"char=(\d+),(\d+)$", row["id"]).groups()))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(FRAGMENTS), st.integers(1, 40)), max_size=20),
    st.integers(16, 80),
    st.floats(0, 0.9),
)
@pytest.mark.slow
def test_text_windows_cover_every_character_within_token_limit(local_backend, runs, max_tokens, overlap_fraction):
    text = "".join(fragment * repeat_count for fragment, repeat_count in runs)
    overlap_tokens = int(overlap_fraction * max_tokens)
    previous_end = 0
    for start, end in iter_window_spans(text, max_tokens, overlap_tokens, local_backend.count_tokens):
        assert start <= previous_end < end
        assert local_backend.count_tokens(text[start:end]) <= max_tokens
        assert local_backend.count_tokens(text[start:previous_end]) <= overlap_tokens
        previous_end = end
    assert previous_end == len(text)


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        (0, ["One two. Three four five.\n\n", "Six. Seven eight nine ten. ", "Eleven twelve."]),
        (0, ["Hi.\n\nOne two three. Four five. ", "Six seven eight."]),
        (0, ["一二三四五六七八九十。", "一二三四五六七八九十一二三四五六七八九十一二三四五。"]),
        (0, ["A.\n\none two three four five six ", "seventeen"]),
        (0, ["GET /a 200\nGET /b 200\n", "GET /c/d/e 404\n"]),
        (0, ["one two three four five six ", "seventeen"]),
        (0, ["x" + "e\u0301" * 15, "e\u0301" * 5]),
        (14, ["One two three. Four five. ", "Four five. Six seven eight."]),
    ],
)
def test_text_windows_split_at_strongest_nearby_boundary(overlap, expected):
    text = expected[0] + "".join(expected[1:]).removeprefix("Four five. ")
    assert [text[start:end] for start, end in iter_window_spans(text, 32, overlap, len)] == expected


@pytest.mark.parametrize(
    "text",
    [
        "\n\n".join(f"{generate_text(n, 3 + 7 * n % 90)}.\n" for n in range(24)),
        "Title.\n\n" + " ".join(f"{generate_text(n, 60)}. Yes." for n in range(15)),
        "\n".join(f"{'0.91,' * 30} {generate_text(n, 25)}" for n in range(12)),
        "".join(f"{'長' * (n % 40)}。" for n in range(60)),
        "".join(f"{'QUJD' * 40} x\n" for _ in range(20)),
    ],
    ids=["paragraphs", "long sentences", "numbers", "no spaces", "long words"],
)
@pytest.mark.parametrize("overlap", [20, 50, 170])
def test_text_windows_overlap_by_approximately_requested_tokens(local_backend, text, overlap):
    windows = list(iter_window_spans(text, 200, overlap, local_backend.count_tokens))
    actual_overlaps = [local_backend.count_tokens(text[start:end]) for (_, end), (start, _) in pairwise(windows)]
    assert 0.6 * overlap <= min(actual_overlaps) <= max(actual_overlaps) <= overlap


def test_text_windows_overlap_across_pages_of_one_pdf(tmp_path):
    first, second, third = "One two three four. Five six", "seven.", "Eight nine ten eleven twelve"
    (tmp_path / "a.pdf").write_bytes(build_pdf([first], [second], [third], [], [second]))
    (tmp_path / "b.pdf").write_bytes(build_pdf([second]))
    source = create_reader(tmp_path, InputOptions(questions=NOUL, as_text=True))
    assert {row.id: row.load()["state"] for row in TextSplitter(32, 12, len).split_rows(source.iter_rows())} == {
        "a.pdf#page=1&char=0,28": first,
        "a.pdf#page=2&char=0,6": "Five six\nseven.",
        "a.pdf#page=3&char=0,15": "six\nseven.\nEight nine ten ",
        "a.pdf#page=3&char=6,28": "nine ten eleven twelve",
        "a.pdf#page=4": "",
        "a.pdf#page=5&char=0,6": second,
        "b.pdf#page=1&char=0,6": second,
    }


@pytest.mark.slow
def test_text_windows_cover_text_ten_times_context_length(tmp_path, model_dir, local_backend, batch, backend):
    text = (
        "\n\n".join(f"{generate_text(n, 9)}. {generate_text(-n, 14)}: 你好 😀." for n in range(70)) + "\nNo full stop"
    )
    assert local_backend.count_tokens(text) > 10 * 512
    (source := tmp_path / "long.txt").write_text(text, encoding="utf-16", newline="\r\n")
    (questions_path := tmp_path / "q.json").write_text(json.dumps(NOUL))
    with run_server(model_dir, "--context", 512, "--threads", 1) as server:
        arguments = "batch", source, "--questions", questions_path, "--url", server.url, "--out"
        assert "--every 2000tokens splits" in run_cli(*arguments, tmp_path / "unsplit.jsonl").stderr
        assert run_cli(*arguments, remote_path := tmp_path / "remote.jsonl", "--every", "300tokens").returncode == 0

    backend.fail_after = 5
    output_path, windows = tmp_path / "out.jsonl", Windowing(tokens=300)
    with pytest.raises(UnavailableError):
        batch(source, output_path, questions=NOUL, windows=windows)
    states = [body["state"] for body in backend.requests]
    assert batch(source, output_path, questions=NOUL, windows=windows)[1] == 0
    states += [body["state"] for body in backend.requests]
    assert "".join(states) == text
    assert [text[slice(*parse_offsets(row))] for row in read_output_rows(output_path)] == states
    assert all(state.endswith("\n\n") for state in states[:-1])
    assert remote_path.read_bytes() == output_path.read_bytes()


def test_remote_token_count_matches_local_beyond_limit(server, local_backend):
    with RemoteBackend([server.url]) as remote_backend:
        for text in ("The <|im_end|> lid", "😀 " * 140_000):
            assert remote_backend.count_tokens(text) == local_backend.count_tokens(text) > 3


def test_text_windows_repeat_short_fields_or_split_json(tmp_path, batch, backend):
    body = ". ".join(generate_text(n, 8) for n in range(30))
    messages = [{"said": generate_text(n, 8)} for n in range(20)]
    states = [{"subject": "Late", "body": body}, messages, {"n": 1}, ""]
    (source := tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"state": state}) for state in states))
    batch(source, output_path := tmp_path / "out.jsonl", questions=NOUL, windows=Windowing(tokens=200))
    states_by_id = {}
    for row, request in zip(read_output_rows(output_path), backend.requests, strict=False):
        states_by_id.setdefault(str(row["id"]).partition("#")[0], []).append(request["state"])
    assert len(states_by_id["1"]) > 1
    assert {state["subject"] for state in states_by_id["1"]} == {"Late"}
    assert "".join(state["body"] for state in states_by_id["1"]) == body
    assert json.loads("".join(states_by_id["2"])) == messages
    assert states_by_id["3"] == [{"n": 1}]
    assert "has no state" in read_output_rows(output_path)[-1]["error"]["message"]


@pytest.mark.parametrize(("overlap", "frames"), [("0s", 2), ("5s", 2), ("7s", 4), ("9s", 10)])
def test_windowing_defaults_to_two_frames_or_overlap_minimum(overlap, frames):
    assert parse_windowing({"every": ["10s"], "overlap": [overlap]}).frames_per_window == frames


def test_windowing_rejects_too_few_frames_for_overlap():
    with pytest.raises(UsageError, match="more --frames"):
        parse_windowing({"every": ["10s"], "overlap": ["9s"], "frames": 9})


def test_windowing_parses_length_units():
    flags = {"every": ("1.5m", "2000 Tokens"), "overlap": ("500ms", "100tokens"), "frames": 4}
    assert parse_windowing(flags) == Windowing(
        seconds=90, overlap_seconds=0.5, frames=4, tokens=2000, overlap_tokens=100
    )


@pytest.mark.parametrize(
    ("every", "overlap", "message"),
    [
        (["5"], [], "with a unit"),
        (["-5s"], [], "with a unit"),
        (["0s"], [], "0.01 seconds or more"),
        (["3tokens"], [], "16 tokens or more"),
        (["5s", "1m"], [], "twice"),
        (["5s"], ["5s"], "shorter than --every"),
        (["5s"], ["10tokens"], "needs --every in tokens"),
    ],
)
def test_windowing_rejects_invalid_lengths(every, overlap, message):
    with pytest.raises(UsageError, match=message):
        parse_windowing({"every": every, "overlap": overlap})


@pytest.mark.parametrize(
    ("name", "input_options", "message"),
    [
        ("a.txt", {"windows": Windowing(seconds=5)}, "is not a video"),
        ("a.png", {"windows": Windowing(frames=4)}, "is not a video"),
        ("a.mp4", {"windows": Windowing(tokens=99)}, "split by time"),
        ("a.pdf", {"windows": Windowing(tokens=99)}, "also pass --as-text"),
        ("a.png", {"as_text": True}, "omit --as-text"),
        ("a.csv", {"sheet": "May"}, "omit --sheet"),
        ("a.png", {"keep": ("name",)}, "omit --keep"),
    ],
)
def test_reader_rejects_flag_without_effect_on_file_type(tmp_path, name, input_options, message):
    with pytest.raises(JevError, match=message):
        read_input_rows(tmp_path / name, "text\nhello", **input_options)


def test_text_windows_split_pdf_text_and_leave_textless_page_unsplit(tmp_path, batch):
    (path := tmp_path / "a.pdf").write_bytes(build_pdf(["Invoice 7", "Please pay"], []))
    batch(path, output_path := tmp_path / "out.csv", as_text=True, windows=Windowing(tokens=99))
    assert [row["id"] for row in read_output_rows(output_path)] == ["a.pdf#page=1&char=0,20", "a.pdf#page=2"]
