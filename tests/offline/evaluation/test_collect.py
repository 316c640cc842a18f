import json
from contextlib import nullcontext

from jev_gguf.offline.backends.base import BackendConfig
from jev_gguf.offline.evaluation.collect import collect_results
from jev_gguf.offline.evaluation.labeled_input import open_labeled_input
from jev_gguf.offline.inputs.rows import InputOptions


def test_fixed_option_order_uses_first_occurrence(tmp_path, local_backend):
    first, second = ({"type": "choice", "criteria": names} for names in (["b", "c", "a"], ["a", "b", "c"]))
    rows = [
        {"state": "late", "questions": {question_id: question}, "labels": {question_id: "a"}}
        for question_id, question in (("x", first), ("y", second))
    ]
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    arguments = (open_labeled_input(path, InputOptions()), BackendConfig(lambda: nullcontext(local_backend), 1))

    first_example, second_example = collect_results(*arguments, order_flips=False, fixed_option_order=True).examples
    assert (second_example.question.id, second_example.question.names) == ("y", ("b", "c", "a"))
    assert second_example.label_index == 2
    assert second_example.logits.tolist() == first_example.logits.tolist()
    assert second_example.probabilities.tolist() == first_example.probabilities.tolist()
    assert [example.label_index for example in collect_results(*arguments, order_flips=False).examples] == [2, 0]
