"""jev-gguf's native format files, passed with --format."""

import json

import numpy as np
import pytest

from jev_gguf import Decider, ModelError
from tests.helpers import NOUL, make_test_image


def compute_softmax(logits, temperature):
    weights = np.exp(np.array(logits) / temperature)
    return (weights / weights.sum()).tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_file_sets_labels_order_and_temperatures(load_with_metadata, tmp_path, encoding):
    template = "{{ state }}{% for o in options %} {{ o.label }}={{ o.key }}{% endfor %}"
    definition = {
        "version": 1,
        "template": template,
        "labels": ["0", "1"],
        "yes_first": False,
        "temperatures": {"noul": 3},
    }
    (path := tmp_path / "format.json").write_text(json.dumps(definition, indent="\t"), encoding=encoding)
    result = load_with_metadata({}, format=path).decide("late", NOUL, debug=True)
    assert result["x_jev"]["prompts"]["q"].endswith("late 0=false 1=true")
    expected = compute_softmax(result["x_jev"]["label_logits"]["q"], 3)[1]
    assert result["answers"]["q"]["noul"] == pytest.approx(expected, abs=1e-6)


def test_images_precede_state_if_template_omits_them(model_dir, tmp_path):
    (path := tmp_path / "format.yaml").write_text("template: 'State {{ state }} {{ instructions }}'")
    with Decider(model_dir, threads=1, format=path) as decider:
        result = decider.decide({"a": 1}, NOUL, images=[make_test_image(1)], debug=True)
    assert result["x_jev"]["prompts"]["q"].startswith("State <__media__>{")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("template: [", "neither JSON nor YAML"),
        ("labels: [A, B]", "template: this field is required"),
        ("template: '{{ state }}'\nlables: [A, B]", "lables"),
        ("template: '{{ state }}'\nversion: 2", "upgrade"),
        ("template: '{{ instructions }}'", "never uses the state"),
        ("template: '{{ state }}'\nlabels: [A, zzqq]", "'zzqq' is not one distinct token"),
        ("template: '{{ state }}'\nlabels: [A, A]", "'A' is not one distinct token"),
        ("template: '{{ state }}'\ntemperatures: {noul: -1}", "positive"),
        ("template: '{{ state.__class__.__mro__[0] }}'", "unsafe"),
    ],
)
def test_invalid_format_file_is_rejected_with_reason(load_with_metadata, tmp_path, text, message):
    (path := tmp_path / "format.yaml").write_text(text)
    with pytest.raises(ModelError, match=message):
        load_with_metadata({}, format=path)
