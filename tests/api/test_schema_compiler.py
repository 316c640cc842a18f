"""Compiling a JSON schema to questions, and rendering the answers as a value that matches the schema."""

import json
import math
import random

import jsonschema
import numpy as np
import pytest

from jev_gguf import RequestError
from jev_gguf.api.structured.schema_compiler import compile_schema
from jev_gguf.api.structured.templates import RenderedOutput
from jev_gguf.schema.answers import Answer, Decision
from jev_gguf.schema.unknown_fields import UnknownFields

BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
TAGS = {"type": "array", "items": {"enum": ["a", "b", "c"]}}


def compile_test_schema(schema, instructions=()):
    return compile_schema(schema, "schema", instructions, UnknownFields())


def make_object_schema(**properties):
    return {"type": "object", "properties": properties}


def render_output(compiled_schema, probabilities):
    answers = tuple(
        Answer(question, np.array(p)) for question, p in zip(compiled_schema.questions, probabilities, strict=True)
    )
    return RenderedOutput(compiled_schema.template, Decision("model", answers, 0, 0, {}))


@pytest.mark.parametrize(
    ("field", "question_type", "options"),
    [
        (BOOLEAN, "noul", {"true": None, "false": None}),
        ({"oneOf": [{"const": False, "title": "Dry"}, {"const": True}]}, "noul", {"true": None, "false": "Dry"}),
        ({"type": "boolean", "nullable": True}, "choice", {"yes": None, "no": None, "unknown": None}),
        ({"anyOf": [{"enum": ["a"]}, NULL]}, "choice", {"a": None, "none of these": None}),
        ({"enum": [1, "1", 1, True]}, "choice", {"1": None, '"1"': None, "true": None}),
        ({"enum": ["", "a"]}, "choice", {'""': None, "a": None}),
        ({"oneOf": [{"const": 1, "description": "calm"}, {"const": 2}]}, "choice", {"1": "calm", "2": None}),
        ({"type": "integer", "exclusiveMinimum": 0, "maximum": 10.5, "multipleOf": 5}, "score", {"0": "5", "1": "10"}),
        ({"type": "integer", "minimum": 0, "maximum": 10}, "choice", dict.fromkeys(map(str, range(11)))),
    ],
)
def test_compile_schema_maps_field_to_question(field, question_type, options):
    (question,) = compile_test_schema(make_object_schema(field=field)).questions
    assert (question.type, {option.key: option.description for option in question.options}) == (question_type, options)


def test_compile_schema_distinguishes_fields_of_same_type_by_name():
    mood, address = {"$ref": "#/$defs/Mood"}, {"$ref": "#/$defs/Address"}
    schema = make_object_schema(moodBefore=mood, mood_after=mood, billing=address, shipping={"anyOf": [address, NULL]})
    schema["properties"] |= {"billing.abroad": BOOLEAN | {"title": "Is it far?"}, "late": BOOLEAN | {"title": "Late"}}
    schema["$defs"] = {
        "Mood": {"enum": ["calm", "angry"], "description": "Which mood?"},
        "Address": make_object_schema(abroad=BOOLEAN | {"description": "Not at home."}) | {"title": "Address"},
    }
    questions = compile_test_schema(schema, ["Be strict."]).questions
    assert {question.id: question.instructions for question in questions} == {
        "moodBefore": "Be strict.\nMood Before: Which mood?",
        "mood_after": "Be strict.\nMood after: Which mood?",
        "billing.abroad": "Be strict.\nBilling:\nAbroad: Not at home.",
        "shipping": "Be strict.\nShipping:\nIs there any information about Shipping?",
        "shipping.abroad": "Be strict.\nShipping:\nAbroad: Not at home.",
        '"billing.abroad"': "Be strict.\nIs it far?",
        "late": "Be strict.\nLate?",
    }


@pytest.mark.parametrize(
    ("keywords", "yes_probabilities", "value"),
    [
        ({}, [0.6, 0.2, 0.9], ["a", "c"]),
        ({"maxItems": 1}, [0.6, 0.2, 0.9], ["c"]),
        ({"minItems": 2}, [0.1, 0.3, 0.2], ["b", "c"]),
        ({}, [0.1, 0.3, 0.2], []),
        ({"type": ["array", "null"]}, [0.1, 0.3, 0.2], None),
    ],
)
def test_array_template_selects_most_probable_values_and_logprobs_sum_to_joint(keywords, yes_probabilities, value):
    output = render_output(compile_test_schema(TAGS | keywords), [[p, 1 - p] for p in yes_probabilities])
    assert json.loads(output.text) == value
    joint = math.prod(p if tag in (value or ()) else 1 - p for tag, p in zip("abc", yes_probabilities, strict=True))
    assert sum(token["logprob"] for token in output.build_logprobs(0)) == pytest.approx(math.log(joint))


def test_nullable_object_renders_null_unless_presence_noul_is_yes():
    compiled_schema = compile_test_schema(
        make_object_schema(address={"anyOf": [make_object_schema(abroad=BOOLEAN, kind={"const": "home"}), NULL]})
    )
    assert render_output(compiled_schema, [[0.2, 0.8], [1, 0]]).text == '{"address":null}'
    output = render_output(compiled_schema, [[0.8, 0.2], [1, 0]])
    assert output.text == '{"address":{"abroad":true,"kind":"home"}}'
    assert '"token": "false", "logprob": -9999.0' in json.dumps(output.build_logprobs(2), allow_nan=False)


@pytest.mark.parametrize(
    ("field", "param_suffix", "expected_message"),
    [
        ({"type": ["string", "null"]}, "", "free text"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "", "number without an enum"),
        ({"description": "Anything."}, "", "no type"),
        ({"type": "integer", "minimum": 0}, "", "both bounds"),
        ({"type": "integer", "minimum": 0, "maximum": 10**30}, "", "over 32 integers"),
        ({"type": "integer", "enum": ["a"]}, "", "no value"),
        ({"type": "object", "additionalProperties": BOOLEAN}, "", "no properties"),
        ({"anyOf": [make_object_schema(a=BOOLEAN), make_object_schema(b=BOOLEAN)]}, "", "union"),
        ({"type": "array", "items": {"type": "string"}}, ".items", "free text"),
        ({"type": "array", "items": make_object_schema(a=BOOLEAN)}, ".items", "must be an enum"),
        (TAGS | {"minItems": 4}, ".minItems", "lower it"),
        (TAGS | {"contains": {"const": "a"}}, ".contains", "is not supported"),
        ({"enum": ["a", "b"], "pattern": "a"}, ".pattern", "is not supported"),
        ({"enum": [1, 2], "multipleOf": 0.5}, ".multipleOf", "integer"),
        ({"enum": [1, 2], "exclusiveMinimum": True}, ".exclusiveMinimum", "a number"),
        ({"enum": [[1], 2]}, ".enum.0", "must be text"),
        (BOOLEAN | {"descripton": "Is it late?"}, ".descripton", '"description"'),
        (make_object_schema(a=BOOLEAN) | {"required": ["b"]}, ".required", "'b'"),
        ({"oneOf": [BOOLEAN, {"const": True}]}, ".oneOf", "two branches"),
        ({"allOf": [make_object_schema(a=BOOLEAN), make_object_schema(b=BOOLEAN)]}, ".properties", "specified twice"),
        (
            {"allOf": [make_object_schema(a=BOOLEAN)], "additionalProperties": False},
            ".additionalProperties",
            "another subschema",
        ),
        ({"$ref": "other.json#/field"}, ".$ref", "not in this schema"),
        ({"$ref": "#/properties/field"}, ".$ref", "is recursive"),
        ({"anyOf": [NULL, {"$ref": "#"}]}, ".properties.field.$ref", "is recursive"),
    ],
)
def test_compile_schema_error_names_field_and_keyword(field, param_suffix, expected_message):
    with pytest.raises(RequestError, match=expected_message) as exc_info:
        compile_test_schema(make_object_schema(field=field))
    assert exc_info.value.param == f"schema.properties.field{param_suffix}"


def test_compile_schema_warns_about_ignored_keyword():
    unknown_fields = UnknownFields()
    compile_schema(make_object_schema(late=BOOLEAN | {"x-order": 1, "default": True}), "schema", (), unknown_fields)
    assert unknown_fields.get_warnings() == ("These fields had no effect: 'schema.properties.late.x-order'.",)


def make_reference_chain(depth, wrap_reference, leaf):
    """Build `depth` definitions, each of which is `wrap_reference` applied to a `$ref` to the next one."""
    definitions = {str(i): wrap_reference({"$ref": f"#/$defs/{i + 1}"}) for i in range(depth)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(depth): leaf}}


def make_ten_properties(reference):
    return make_object_schema(**dict.fromkeys("abcdefghij", reference))


@pytest.mark.parametrize(
    ("schema", "instructions", "expected_message"),
    [
        (make_reference_chain(2000, lambda reference: reference, BOOLEAN), "", "32 schemas deep"),
        (make_reference_chain(9, make_ten_properties, BOOLEAN), "", "1024 questions"),
        (make_reference_chain(9, make_ten_properties, {"const": 1}), "", "20000 keywords"),
        (make_reference_chain(9, lambda reference: {"anyOf": [reference] * 10}, BOOLEAN), "", "20000 keywords"),
        ({"allOf": [{"anyOf": [BOOLEAN] * 10}] * 10}, "", "20000 keywords"),
        (make_reference_chain(3, make_ten_properties, {"const": "a" * 10**5}), "", "characters"),
        (make_reference_chain(3, make_ten_properties, {"enum": ["a" * 10**5, "b"]}), "", "characters"),
        (make_reference_chain(3, make_ten_properties, BOOLEAN), "Be strict. " * 10**4, "characters"),
        (make_object_schema(kind={"const": "ticket"}), "", "no field with more than one possible value"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_compile_schema_limits_expansion(schema, instructions, expected_message):
    with pytest.raises(RequestError, match=expected_message):
        compile_test_schema(schema, [instructions])


SCALARS = [None, True, False, 0, 1, 1.0, 2, 2.5, -3, 6, "", "1", "a", "bb", "yes", "true", 'é"\n', "none of these"]
NAMES = ["a", "b", "a.b", "", "$", 'q"', "ü/~"]


def generate_random_schema(rng, definitions, depth=0):
    """Generate a plausible schema, with extra keywords that may not apply to it."""

    def generate_subschema():
        return generate_random_schema(rng, definitions, depth + 1)

    def generate_reference():
        target = generate_subschema()
        definitions[f"d{len(definitions)}"] = target
        return {"$ref": f"#/$defs/d{len(definitions) - 1}"}

    def generate_enum():
        return {"enum": rng.sample(SCALARS, rng.randint(1, 6))}

    leaves = [
        generate_enum,
        lambda: dict(BOOLEAN),
        lambda: {"const": rng.choice(SCALARS)},
        lambda: {"type": "integer", "minimum": rng.randint(-8, 2), "exclusiveMaximum": rng.uniform(1, 14)},
        lambda: {"type": rng.choice(["array", ["array", "null"]]), "items": generate_enum(), "uniqueItems": True},
    ]
    branches = [
        generate_reference,
        lambda: make_object_schema(**{name: generate_subschema() for name in rng.sample(NAMES, 2)}),
        lambda: {"properties": {"a": generate_subschema()}, "required": ["a"], "additionalProperties": False},
        lambda: {rng.choice(["anyOf", "oneOf"]): [generate_subschema(), NULL]},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [generate_subschema(), generate_subschema()]},
    ]
    extras = {
        "type": rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 4),
        "const": rng.choice(SCALARS),
        "required": rng.sample(NAMES, 1),
        "additionalProperties": False,
        "not": {"const": rng.choice(SCALARS)},
        "multipleOf": rng.randint(1, 3),
        **generate_enum(),
        **{name: rng.choice([-1, 0, 1, 1.5, 2]) for name in ("minimum", "maximum")},
        **{name: rng.choice([-1, 0, 1, 1.5, 2]) for name in ("exclusiveMinimum", "exclusiveMaximum")},
        **{name: rng.randint(0, 3) for name in ("minItems", "maxItems", "minLength", "maxLength", "maxProperties")},
    }
    extra_keywords = {name: extras[name] for name in rng.sample(sorted(extras), rng.choice([0, 0, 1, 2]))}
    return rng.choice(leaves if depth > 2 else leaves + branches)() | extra_keywords


def test_rendered_output_validates_against_random_schemas():
    compiled_count = 0
    for seed in range(2000):
        rng, definitions = random.Random(seed), {}
        schema = generate_random_schema(rng, definitions) | {"$defs": definitions}
        try:
            compiled_schema = compile_test_schema(schema)
        except RequestError:
            continue
        compiled_count += 1
        assert len({question.id for question in compiled_schema.questions}) == len(compiled_schema.questions), seed
        assert all(len(set(question.names)) == len(question.names) for question in compiled_schema.questions), seed
        validator, probability_rng = jsonschema.Draft202012Validator(schema), np.random.default_rng(seed)
        for _ in range(4):
            output = render_output(
                compiled_schema,
                [probability_rng.dirichlet([1] * len(question.options)) for question in compiled_schema.questions],
            )
            assert validator.is_valid(json.loads(output.text)), (seed, schema, output.text)
    assert compiled_count > 700
