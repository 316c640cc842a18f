"""Loading the --questions file, as JSON or YAML."""

import json

import pytest

from jev_gguf.api.questions_file import load_questions
from jev_gguf.errors import JevError


def write_and_load_questions(tmp_path, text, name="q.yaml", encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding=encoding)
    return load_questions(tmp_path / name)


def test_yaml_scalars_remain_strings(tmp_path):
    questions = write_and_load_questions(
        tmp_path,
        """
        on:
          type: choice
          criteria: {no: Norway, yes: , true: off, 010: 1:30, null: 1.10}
        stars: {type: score, criteria: [1, 2, null]}
        ok: {Type: Noul, criteria: {Yes: fine, False: broken}}
        """,
    )
    assert questions["on"]["criteria"] == {"no": "Norway", "yes": None, "true": "off", "010": "1:30", "null": "1.10"}
    assert questions["stars"]["criteria"] == ["1", "2", "null"]
    assert questions["ok"] == {"type": "noul", "criteria": {"true": "fine", "false": "broken"}}


@pytest.mark.parametrize("name", ["q.json", "q.yaml"])
def test_load_questions_ignores_code_fence(tmp_path, name):
    questions = write_and_load_questions(tmp_path, '```json\n{"q": {"type": "noul"}}\n```\n', name)
    assert questions == {"q": {"type": "noul"}}


def test_yaml_merge_keys_can_be_overridden(tmp_path):
    questions = write_and_load_questions(
        tmp_path, "a: &a {type: noul, instructions: One}\nb: {<<: *a, instructions: Two}\n---\n"
    )
    assert questions["b"] == {"type": "noul", "instructions": "Two"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["q.json", "q.yaml"])
def test_load_questions_accepts_request_body_in_any_encoding(tmp_path, name, encoding):
    questions = {"q": {"type": "noul", "instructions": "Café?"}}
    text = json.dumps({"state": "", "questions": questions}, ensure_ascii=False)
    assert write_and_load_questions(tmp_path, text, name, encoding) == questions


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.yaml", "a: {type: noul}\na: {type: noul}", "'a' on line 2 appears twice"),
        ("q.json", '{"a": {"type": "noul"}, "a": {"type": "noul"}}', "'a' appears twice"),
        ("q.json", '{\n"a": {"type": "noul"},\n}', "line [23]: not valid JSON"),
        ("q.yaml", "a:\n\ttype: noul", "line 2: not valid YAML"),
        ("q.yaml", "a: {type: noul, instruction: Hi}", "an unknown field 'instruction'"),
        ("q.yaml", "a: {type: noul, criteria: {maybe: so}}", "'true' and 'false'"),
        ("q.yaml", "a: {type: choice}", "a.criteria"),
        ("q.yaml", "a: {type: noul}\n---\nb: {type: noul}", "several YAML documents"),
        ("q.yaml", "a: &a [*a]", "recursion"),
        ("q.yaml", "a:\n  type:\xa0noul\n  instructions: Hi", "no-break spaces"),
        ("q.json", "\n", "expected question ids"),
        ("q.yaml", "", "expected question ids"),
    ],
)
def test_load_questions_rejects_invalid_file_with_one_line_error(tmp_path, name, text, message):
    with pytest.raises(JevError, match=message) as exc_info:
        write_and_load_questions(tmp_path, text, name)
    assert "\n" not in str(exc_info.value)
