import json

import pytest

from jev_gguf.errors import JevError, RequestError
from jev_gguf.offline.evaluation.labeled_input import open_labeled_input
from jev_gguf.offline.evaluation.labels import load_labeled_request
from jev_gguf.offline.inputs.rows import InputOptions
from tests.helpers import NOUL, make_test_image

KIND_QUESTION = {"kind": {"type": "choice", "criteria": ["invoice", "cover_letter"]}}


@pytest.fixture
def scans_directory(tmp_path):
    for directory in ("Invoice/2024", "cover letter", "misc", "empty", ".git"):
        (tmp_path / "scans" / directory).mkdir(parents=True)
    for name in ("root.png", "Invoice/2024/é.png", "misc/c.png"):
        make_test_image(1).save(tmp_path / "scans" / name)
    make_test_image(1).save(tmp_path / "scans/cover letter/b.pdf", save_all=True, append_images=[make_test_image(2)])
    return tmp_path / "scans"


def read_labels(path, labels=None, questions=KIND_QUESTION, **input_options):
    """Return each row's labels or error message by id, and the labels that match no row."""
    labels_file, labels_by_id = None, {}
    if labels is not None:
        labels_file = path.with_name("labels.csv")
        labels_file.write_bytes(labels if isinstance(labels, bytes) else labels.encode())
    source = open_labeled_input(path, InputOptions(questions=questions, **input_options), labels_file)
    for row in source.iter_rows():
        try:
            labels_by_id[row.id] = " ".join(
                question.names[label_index] for question, label_index in load_labeled_request(row)[1]
            )
        except RequestError as error:
            labels_by_id[row.id] = str(error).replace(f"{path.parent}/", "")
    return labels_by_id, [description.replace(f"{path.parent}/", "") for description in source.unmatched_labels]


@pytest.mark.parametrize("questions", [KIND_QUESTION, NOUL | KIND_QUESTION])
def test_subdirectory_name_labels_all_nested_files(scans_directory, questions):
    assert read_labels(scans_directory, questions=questions) == (
        {
            "root.png": "the file is not in a subdirectory, so it has no label",
            "cover letter/b.pdf#page=1": "cover_letter",
            "cover letter/b.pdf#page=2": "cover_letter",
            "Invoice/2024/é.png": "invoice",
            "misc/c.png": "the label 'misc' is not an answer to 'kind'; use one of invoice, cover_letter",
        },
        ["directory empty, which is a symlink or has no media"],
    )


def test_subdirectory_labels_are_rejected_if_ambiguous_or_missing(scans_directory):
    with pytest.raises(JevError, match="answers to 'kind' or to 'duplicate'"):
        read_labels(scans_directory, questions=KIND_QUESTION | {"duplicate": KIND_QUESTION["kind"]})
    with pytest.raises(JevError, match=r"--labels .* such as 'b.pdf#page=1'"):
        read_labels(scans_directory / "cover letter")


@pytest.mark.parametrize(
    ("labels", "input_options"),
    [
        (
            "id,label\nInvoice/2024/é.png,invoice\ncover letter/b.pdf#page=2,invoice\nabsent.png,invoice\nmisc/c.png,",
            {},
        ),
        (
            "Scans\r\nKind;File;Note\r\nINVOICE;.\\invoice\\2024\\e\u0301.PNG;x\r\ninvoice;absent.png\r\n;;\r\n"
            "invoice; cover letter/b.pdf#page=2\r\n".encode("utf-16"),
            {"id_column": "file"},
        ),
    ],
)
def test_labels_table_matches_by_id_and_reports_unmatched(scans_directory, labels, input_options, caplog):
    labels_by_id, unmatched = read_labels(scans_directory, labels, **input_options)
    assert list(labels_by_id.values()) == [
        *["the row has no label in labels.csv"] * 2,
        "invoice",
        "invoice",
        labels_by_id["root.png"],
    ]
    assert unmatched == ["'absent.png' on line 4 of labels.csv"]
    assert "absent.png" in caplog.text


def test_file_label_is_default_for_its_pages(scans_directory):
    labels = "id,kind\nb.pdf#page=2,invoice\nb.pdf,cover letter"
    assert read_labels(scans_directory / "cover letter/b.pdf", labels) == (
        {"b.pdf#page=1": "cover_letter", "b.pdf#page=2": "invoice"},
        [],
    )


def test_labels_table_matches_id_or_row_number_but_not_duplicate_id(tmp_path):
    rows = [
        {"state": "a", "questions": KIND_QUESTION | NOUL} | ({"id": row_id} if row_id else {})
        for row_id in (None, "=x", "a", "A", 9, 9)
    ]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    labels_by_id, _ = read_labels(path, "id,kind,q\n1.0,invoice,no\n'=x,,yes\nA,,no\n9,,no", questions=None)
    assert [labels_by_id[row_id] for row_id in (1, "=x", "a", "A")] == [
        "invoice no",
        "yes",
        "the row has no label in labels.csv",
        "no",
    ]
    assert "several rows have this id" in labels_by_id[9]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("id,label\nroot.png,invoice\nroot.png,cover_letter", "line 3: .* but 'invoice' on an earlier line"),
        ("id,label\nscans/root.png,invoice", "it has scans/root.png, and the rows are root.png"),
        ("file,label\nroot.png,invoice", "'file, label'.*--id-column"),
        ("id,class\nroot.png,invoice", "'id, class'.*--label-column"),
        ("id,label\nroot.png,", "no labels below its header"),
        ("id,label\nroot,1.png,invoice", "line 2 has more cells"),
        ('id,label\n"root.png,invoice', "line 2 has an unmatched quote"),
        ("id,label,Label\nroot.png,invoice,x", "two columns named 'label'"),
        ("id,label,kind\nroot.png,invoice,cover_letter", "two label columns for 'kind'"),
    ],
)
def test_labels_table_is_rejected_if_invalid_or_ambiguous(scans_directory, labels, message):
    with pytest.raises(JevError, match=message):
        read_labels(scans_directory, labels)
