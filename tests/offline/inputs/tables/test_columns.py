"""Role detection for columns and JSONL fields: state, label or media."""

import csv
import io
import json
import shutil

import pytest

from jev_gguf.errors import JevError
from tests.helpers import EDGE_CASE_DIRECTORY, run_cli
from tests.offline.inputs.helpers import QUESTIONS, read_input_rows


@pytest.fixture(params=["csv", "jsonl"])
def read_table_values(request, tmp_path):
    """A function that reads a table as CSV, or as JSONL with the same records."""

    def read_table(table, **input_options):
        if request.param == "jsonl":
            table = "\n".join(map(json.dumps, csv.DictReader(io.StringIO(table))))
        return [value for _, value in read_input_rows(tmp_path / f"t.{request.param}", table, **input_options)]

    return read_table


@pytest.mark.parametrize(
    "table",
    [
        (EDGE_CASE_DIRECTORY / "work-items.csv").read_text(),
        "name,city,state\nAda,Sydney,New South Wales\n",
        "id,state,summary\n1,Waiting on a third party,The printer on floor two is offline again\n",
        "id,state,town\n1,Rio Grande do Sul,Canoas\n2,Rio Grande do Sul,Pelotas\n",
        "id,state,title\n1,处理中,打印机无法连接\n",
        "number,state,short_description\nINC1,2,VPN is down\n",
    ],
)
def test_status_like_state_column_requires_column_flag(read_table_values, table):
    with pytest.raises(JevError, match=r"status or a location.*--column state"):
        read_table_values(table)
    records = [{name.lower(): cell for name, cell in record.items()} for record in csv.DictReader(io.StringIO(table))]
    assert read_table_values(table, columns=("state",)) == [record["state"] for record in records]


@pytest.mark.parametrize(
    ("table", "states"),
    [
        ("id,state\n1,late\n", ["late"]),
        ("id,state,label\n1,late,yes\n", ["late"]),
        ("state,channel,at\nMy parcel is late,email,2024-01-02 10:00\nThanks,fax,\n", ["My parcel is late", "Thanks"]),
        ("state,channel\n我的包裹已经迟到了三天请退款,email\n", ["我的包裹已经迟到了三天请退款"]),
        (f"state,notes\n{'so late ' * 9}now,{'and more ' * 30}\n", ["so late " * 9 + "now"]),
    ],
)
def test_text_like_state_column_needs_no_flag(read_table_values, table, states):
    assert read_table_values(table) == states


def test_request_row_state_is_not_checked(tmp_path):
    request = {"state": "New", "note": "a longer text than the state", "questions": QUESTIONS}
    assert read_input_rows(tmp_path / "t.jsonl", json.dumps(request)) == [(1, "New")]


@pytest.mark.parametrize(
    ("labels", "input_options"),
    [
        ("Q", {}),
        ("label", {}),
        ("q,label", {}),
        ("truth", {"label_columns": {"q": "truth"}}),
        ("q,t", {"label_columns": {"q": "t"}}),
    ],
)
def test_batch_and_eval_send_same_state_without_labels(read_table_values, labels, input_options):
    table = f"id,subject,body,{labels}\n1,Late,Very{',yes' * len(labels.split(','))}\n"
    for labeled in (False, True):
        assert read_table_values(table, labeled=labeled, **input_options) == [{"subject": "Late", "body": "Very"}]


def test_labels_object_is_excluded_but_labels_list_is_sent(tmp_path):
    rows = read_input_rows(
        tmp_path / "t.jsonl", '{"body": "a", "labels": {"q": true}}\n{"body": "b", "labels": ["bug"]}'
    )
    assert rows == [(1, "a"), (2, {"body": "b", "labels": ["bug"]})]


def test_column_named_after_question_is_sent_if_selected_or_only_column(read_table_values):
    assert read_table_values("id,body,q\n1,late,why\n", columns=("body", "q")) == [{"body": "late", "q": "why"}]
    assert read_table_values("id,q\n1,why\n") == ["why"]


def test_question_id_equal_to_media_field_does_not_drop_images(tmp_path):
    questions = {"images": {"type": "noul"}}
    rows = read_input_rows(tmp_path / "t.jsonl", '{"images": ["a.png"]}', "images", questions=questions)
    assert rows == [(1, ["a.png"])]
    assert read_input_rows(tmp_path / "t.csv", "images\na.png\n", "images", questions=questions) == [(1, ["a.png"])]


def test_duplicate_name_columns_are_all_sent(tmp_path):
    comments = {"comment": ["Restarted it", "Still offline"]}
    assert read_input_rows(EDGE_CASE_DIRECTORY / "two-comments.csv", columns=("Comment",)) == [(1, comments)]
    assert read_input_rows(EDGE_CASE_DIRECTORY / "two-comments.csv", id_column="issue key") == [
        ("OPS-1", {"summary": "Printer offline"} | comments)
    ]
    assert read_input_rows(tmp_path / "t.csv", "text,id,Text\na,1,b\n,2,c\n,3\n") == [
        ("1", {"text": ["a", "b"]}),
        ("2", {"text": ["c"]}),
        ("3", "error: line 4 has nothing in text"),
    ]


@pytest.mark.parametrize(
    ("table", "body"),
    [
        ("images\na.png\n", {"images": ["a.png"]}),
        ("Image,text\nScreen Shot at 9.41.PNG,torn\n", {"state": "torn", "images": ["Screen Shot at 9.41.PNG"]}),
        (
            'id,images\n1,"a, b.png; c.jpg|d.heic,e.mov"\n',
            {"images": ["a, b.png", "c.jpg", "d.heic"], "videos": ["e.mov"]},
        ),
        ('id,files\n1,"[""a.png"", ""b.png""]"\n', {"images": ["a.png", "b.png"]}),
        ("id,video,image,image\n1,a.gif,b.png,c.png\n", {"videos": ["a.gif"], "images": ["b.png", "c.png"]}),
        ('id,images\n1,"data:image/png;base64,AAAA"\n', {"images": ["data:image/png;base64,AAAA"]}),
        ("id,make,images\n1,Ford,\n2,Kia,a.png\n", {"state": "Ford"}),
        ("text,images,files\nlate,2,app.ts\n", {"state": "late"}),
        ("text\nI cannot open photo.jpg\n", {"state": "I cannot open photo.jpg"}),
    ],
)
def test_table_media_columns_become_images_and_videos(tmp_path, table, body):
    assert read_input_rows(tmp_path / "t.csv", table, None)[0][1] == body | {"questions": QUESTIONS}


def test_custom_media_column_requires_media_column_flag(read_table_values, caplog):
    for input_options in ({}, {"media_allowed": True}, {"media_allowed": True, "columns": ("photo",)}):
        with pytest.raises(JevError, match="--media-column photo"):
            read_table_values("id,photo\n1,a.png\n", **input_options)
    assert read_table_values("id,photo\n1,a.png\n", columns=("photo",)) == ["a.png"]
    assert read_table_values("text,photo\ntorn,a.png\n") == ["torn"]
    assert "--media-column photo would load them" in caplog.text
    with pytest.raises(JevError, match="'foto'"):
        read_table_values("text,photo\ntorn,a.png\n", media_columns=("foto",))
    assert read_table_values("note,Photo\ntorn,a.png\nlate,\n", media_columns=("photo",), field=None) == [
        {"state": "torn", "images": ["a.png"], "questions": QUESTIONS},
        {"state": "late", "questions": QUESTIONS},
    ]


def test_column_flag_excludes_images_unless_media_is_allowed(tmp_path):
    table, columns = "name,images\nLamp,a.png\n", ("name",)
    assert "images" not in read_input_rows(tmp_path / "t.csv", table, None, columns=columns)[0][1]
    assert read_input_rows(tmp_path / "t.csv", table, "images", columns=columns, media_allowed=True) == [(1, ["a.png"])]


def test_batch_answers_table_image_and_reports_missing_file_as_error_row(tmp_path, model_dir, decider):
    shutil.copy(EDGE_CASE_DIRECTORY / "disc.png", tmp_path)
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    flags = ("--questions", tmp_path / "q.json", "--model", model_dir, "--threads", 1, "--media-root", tmp_path)
    result = run_cli("batch", EDGE_CASE_DIRECTORY / "image-names.csv", *flags, "--out", tmp_path / "out.jsonl")
    assert result.returncode == 0, result.stderr
    valid_row, missing_file_row = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert valid_row["answers"] == decider.decide(None, QUESTIONS, images=[EDGE_CASE_DIRECTORY / "disc.png"])["answers"]
    assert "no file named missing.png" in missing_file_row["error"]["message"]
