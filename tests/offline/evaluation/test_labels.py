import pytest

from jev_gguf.errors import RequestError
from jev_gguf.offline.evaluation.labels import load_labeled_request
from jev_gguf.offline.inputs.rows import Row

QUESTIONS = {
    "ok": {"type": "noul"},
    "team": {"type": "choice", "criteria": ["card_lost", "us", "US", "2"]},
    "mood": {"type": "score", "criteria": ["calm", "angry"]},
    "stars": {"type": "score", "criteria": ["1", "2", "3"]},
}


def resolve_labels(**labels):
    return load_labeled_request(Row(1, lambda: {"state": "", "questions": QUESTIONS}, labels))


@pytest.mark.parametrize(
    ("question", "label", "index"),
    [
        ("ok", True, 0),
        ("ok", " FALSE", 1),
        ("OK", 0, 1),
        ("ok", "1.0", 0),
        ("team", "Card lost", 0),
        ("team", "US", 2),
        ("team", 2.0, 3),
        ("team", "2.00E+00", 3),
        ("mood", "Angry", 1),
        ("mood", 0, 0),
        ("stars", 1, 0),
    ],
)
def test_labels_accept_common_spellings(question, label, index):
    assert [label_index for _, label_index in resolve_labels(**{question: label})[1]] == [index]


def test_labeled_request_omits_unlabeled_questions():
    assert list(resolve_labels(ok="", team=None, mood="calm")[0]["questions"]) == ["mood"]


@pytest.mark.parametrize("labels", [{"team": "Us"}, {"stars": 0}, {"mood": 2}, {"ok": "maybe"}, {"typo": 1}, {}])
def test_ambiguous_or_unknown_label_is_rejected(labels):
    with pytest.raises(RequestError, match="label"):
        resolve_labels(**labels)


def test_label_list_must_have_at_most_one_item():
    _, [(question, index)] = resolve_labels(team=["US"], mood=[])
    assert (question.id, index) == ("team", 2)
    with pytest.raises(RequestError, match="several labels for 'team'"):
        resolve_labels(team=["us", "US"])
