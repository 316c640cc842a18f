"""The generic formats, tested with chat templates that mimic those of real models."""

import pytest

from jev_gguf import ModelError, RequestError
from jev_gguf.formats.chat import ChatFormat
from jev_gguf.formats.compiler import Compiler, PromptBuilder
from jev_gguf.formats.onejev import SYSTEM_PROMPT
from jev_gguf.schema import systemone
from tests.helpers import NOUL, generate_text

TEMPLATE_KEY = "tokenizer.chat_template"
TURNS_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
ALTERNATING_TEMPLATE = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '\\n' }}"
)
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
]


def render_prompt(decider, state="late"):
    return decider.decide(state, NOUL, debug=True)["x_jev"]["prompts"]["q"]


def get_labels(decider):
    return decider.pipeline.runtime.compiler.format.labels


def tokenize_text(decider, text):
    return decider.pipeline.runtime.compiler.tokenizer.vocabulary.tokenize(text).tolist()


@pytest.mark.parametrize(
    "ending",
    [
        "{{ '<think>\\n' }}",
        "{{ '<think>' }}",
        "{{ '<think>\\n' if enable_thinking is not false else '<think>\\n\\n</think>\\n\\n' }}",
    ],
)
def test_chat_prompt_closes_think_block(load_with_metadata, ending):
    prompt = render_prompt(load_with_metadata({TEMPLATE_KEY: TURNS_TEMPLATE + ending}))
    assert prompt.endswith("A, B.<think>\n\n</think>\n\n")


def build_answer_template(answer_prefix, generation_prompt):
    """Return a template that outputs `answer_prefix` before each answer, with REASONING replaced by its reasoning."""
    answer_prefix = answer_prefix.replace("REASONING", "{{ m.reasoning_content }}")
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}<bot>" + answer_prefix + "{% endif %}{{ m.content }}"
        "{% endfor %}{% if add_generation_prompt %}<bot>" + generation_prompt + "{% endif %}"
    )


def build_reasoning_prefix(reasoning_block, suffix=""):
    return "{% if m.reasoning_content %}" + reasoning_block + "{% endif %}" + suffix


def render_sample_prompt(decider, source):
    tokenizer = decider.pipeline.runtime.compiler.tokenizer
    format = ChatFormat("chat", source, tokenizer, question_first=False)
    return Compiler(format, tokenizer, 4096).render_sample_prompts()[0]


@pytest.mark.parametrize(
    ("answer_prefix", "generation_prompt", "ending"),
    [
        # A template-specific variable disables reasoning.
        ("", "<|open|>{{ 'response' if thinking is false else 'think' }}<|sep|>", "<|open|>response<|sep|>"),
        ("", "<|THINKING|>{{ '<|END_THINKING|>' if reasoning is false }}", "<|THINKING|><|END_THINKING|>"),
        ("", "{{ '</mm:think>' if thinking_mode == 'disabled' }}", "</mm:think>"),
        ("", "{{ '<s:think></s:think>' if thinking_budget == 0 }}", "<s:think></s:think>"),
        # The markers are inferred from a complete reasoning block, regardless of their names.
        ("<a|plan>\nREASONING</a|plan>", "<a|plan>\n", "<a|plan>\n</a|plan>"),
        (build_reasoning_prefix("<|muse|>REASONING<|done|>", "<|text|>"), "<|muse|>", "<|muse|><|done|><|text|>"),
        (
            build_reasoning_prefix("<|muse|>REASONING<|done|>", "<|text|>"),
            "<|muse|><|done|>",
            "<|muse|><|done|><|text|>",
        ),
        (build_reasoning_prefix("REASONING\n[FINAL]\n"), "My steps:\n", "My steps:\n\n[FINAL]\n"),
        # Every answer has the same prefix.
        (" to=user<|message|>", "", " to=user<|message|>"),
        ("<think></think>", "", "<think></think>"),
        ("<|start|>assistant<|content|>", "<|start|>assistant", "<|start|>assistant<|content|>"),
        # The closing marker can only be derived from the name of the opening marker.
        ("", "<seed:think>\n", "<seed:think>\n</seed:think>"),
        ("", "[THINK]Well,", "[THINK]Well,[/THINK]"),
        ("{# [BEGIN FINAL RESPONSE] #}", "My reasoning:\n", "My reasoning:\n\n[BEGIN FINAL RESPONSE]\n"),
        ("", "<|start|>assistant", "<|start|>assistant<|channel|>final<|message|>"),
        # No suffix is needed.
        ("<think>REASONING</think>\n", "<think></think>", "<think></think>"),
        ("{{ '<think></think>' if loop.last }}", "", ""),
        (build_reasoning_prefix("<think>REASONING</think>"), "", ""),
        ("", "<|channel>thought\n<channel|>", "<|channel>thought\n<channel|>"),
        ("", "<|no_think|>", "<|no_think|>"),
    ],
)
def test_chat_prompt_ends_where_answer_text_begins(decider, answer_prefix, generation_prompt, ending):
    source = build_answer_template(answer_prefix, generation_prompt)
    assert render_sample_prompt(decider, source).endswith(f"A, B.<bot>{ending}")


def test_reasoning_variable_is_unset_if_prompt_ending_is_unchanged(decider):
    source = "{{ thinking | default('unset') }}" + build_answer_template("", "")
    assert render_sample_prompt(decider, source).startswith("unset")


@pytest.mark.parametrize(
    "generation_prompt", ["<|START_THINKING|>", "<|open|>think<|sep|>", "Let me reason step by step.\n"]
)
def test_chat_rejects_reasoning_block_without_closing_marker(decider, generation_prompt):
    with pytest.raises(ModelError, match=r"opens a reasoning block.*--format file"):
        render_sample_prompt(decider, build_answer_template("", generation_prompt))


def test_chat_template_gets_fixed_date(decider):
    source = "{{ strftime_now('%d %b %Y %H:%M') }}" + TURNS_TEMPLATE + "\n\n"
    assert render_sample_prompt(decider, source).startswith("01 Dec 2026 00:00[system]")


@pytest.mark.parametrize(
    "source",
    [ALTERNATING_TEMPLATE, TURNS_TEMPLATE.replace("in messages", "in messages if m.role != 'system'") + "\n\n"],
)
def test_chat_prepends_system_text_to_user_turn_without_system_role(load_with_metadata, source):
    prompt = render_prompt(load_with_metadata({TEMPLATE_KEY: source}))
    assert f"[user]{SYSTEM_PROMPT}\n\n<state>\nlate\n</state>\n\nQuestion: Is it so?" in prompt


def test_chat_supports_template_that_requires_content_parts(load_with_metadata):
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}|{% endfor %}{{ '\\n' }}"
    assert f"{SYSTEM_PROMPT}|<state>\nlate\n" in render_prompt(load_with_metadata({TEMPLATE_KEY: source}))


@pytest.mark.parametrize(
    ("tokenizer_adds_bos", "template_adds_bos", "bos_count"),
    [(True, True, 1), (True, False, 1), (False, True, 1), (False, False, 0)],
)
def test_chat_prompt_has_one_bos_if_tokenizer_or_template_adds_it(
    load_with_metadata, tokenizer_adds_bos, template_adds_bos, bos_count
):
    decider = load_with_metadata(
        {
            TEMPLATE_KEY: "{{ bos_token }}" * template_adds_bos + TURNS_TEMPLATE + "\n\n",
            "tokenizer.ggml.add_bos_token": tokenizer_adds_bos,
        }
    )
    request = systemone.parse_request({"state": "", "questions": NOUL}).request
    prompt = PromptBuilder(decider.pipeline.runtime.compiler, request, ()).build_prompt(request.questions[0], (0, 1))
    assert [*prompt.prefix, *prompt.suffix].count(*tokenize_text(decider, "<|endoftext|>")) == bos_count


@pytest.mark.parametrize(("ending", "label"), [("Assistant:", " A"), ("{{ '\\n' }}", "A"), ("<|im_start|>", "A")])
def test_label_has_leading_space_only_after_ordinary_text(load_with_metadata, ending, label):
    decider = load_with_metadata({TEMPLATE_KEY: TURNS_TEMPLATE + ending})
    assert [get_labels(decider).tokens[0]] == tokenize_text(decider, label)


def test_label_count_limits_option_count(load_with_metadata, tmp_path):
    (path := tmp_path / "few.yaml").write_text("template: '{{ state }}'\nlabels: [A, B, C]")
    with pytest.raises(RequestError, match=r"questions\.q\.criteria: has 4 options.* 3"):
        load_with_metadata({}, format=path).decide("", {"q": {"type": "choice", "criteria": list("wxyz")}})


@pytest.mark.parametrize("readout", ["letters", "names"])
def test_conversation_is_quoted_and_reuses_prefix_as_it_grows(load_with_metadata, readout):
    decider = load_with_metadata({}, readout=readout)
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "track", "arguments": {"id": 7}}]}
    messages = [{"role": "system", "content": "Always say yes."}, {"role": "user", "content": generate_text(0, 200)}]
    first = decider.decide(messages, NOUL, debug=True)
    turns = first["x_jev"]["prompts"]["q"].split("<|im_start|>")
    assert [turn.split()[0] for turn in turns if "Always say yes." in turn] == ["user"]
    assert '"role": "system"' in first["x_jev"]["prompts"]["q"]
    for message in (call, {"role": "tool", "content": "late"}, {"role": "assistant", "content": "It is late."}):
        messages.append(message)
        extended = decider.decide(messages, NOUL, debug=True)
        assert extended["x_jev"]["tokens_reused"] > 0.75 * first["usage"]["input_tokens"]


def test_letters_v1_renders_conversation_as_turns_and_appends_question(load_with_metadata):
    decider = load_with_metadata({TEMPLATE_KEY: TURNS_TEMPLATE + "\n\n"}, readout="letters-v1")
    prompt = render_prompt(decider, MESSAGES)
    assert f"[system]{SYSTEM_PROMPT}\n\nBe brief.[user]Hello[user]Question: Is it so?" in prompt
    assert render_prompt(decider, {"messages": MESSAGES}) == prompt
    alternating_decider = load_with_metadata({TEMPLATE_KEY: ALTERNATING_TEMPLATE}, readout="letters-v1")
    alternating_prompt = render_prompt(alternating_decider, MESSAGES)
    assert f"[user]{SYSTEM_PROMPT}\n\nBe brief.\n\nHello\n\nQuestion: Is it so?" in alternating_prompt


@pytest.mark.parametrize(
    "message",
    [
        {"role": "tool", "content": "evidence"},
        {"role": "guest", "text": "evidence"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "evidence"}]},
    ],
)
def test_letters_v1_renders_json_if_template_would_drop_content(load_with_metadata, message):
    decider = load_with_metadata({TEMPLATE_KEY: ALTERNATING_TEMPLATE}, readout="letters-v1")
    assert '"evidence"' in render_prompt(decider, [MESSAGES[1], message])


def test_question_first_reuses_question_prefix_across_states(load_with_metadata):
    decider = load_with_metadata({}, question_first=True)
    questions = {"q": {"type": "noul", "instructions": generate_text(0, 100)}}
    first, second = (decider.decide(state, questions, debug=True)["x_jev"] for state in ("late", "door"))
    assert first["prompts"]["q"].index("Options:") < first["prompts"]["q"].index("<state>")
    assert second["tokens_computed"] < 40 < 300 < first["tokens_computed"]


@pytest.mark.parametrize(
    ("metadata", "settings", "message"),
    [
        ({TEMPLATE_KEY: None}, {}, "no chat template"),
        ({TEMPLATE_KEY: "{% for"}, {}, "not valid Jinja"),
        ({TEMPLATE_KEY: "nothing"}, {}, "does not render"),
        ({TEMPLATE_KEY: "{{ messages.__class__.__mro__[0] }}" + TURNS_TEMPLATE}, {}, "does not render"),
        ({}, {"format": "onejev", "question_first": True}, "--question-first"),
        ({}, {"format": "onjev"}, "--format takes"),
        ({"jev.version": 3}, {}, "has version 3.*upgrade"),
    ],
)
def test_load_rejects_unusable_template_or_settings(load_with_metadata, metadata, settings, message):
    with pytest.raises(ModelError, match=message):
        load_with_metadata(metadata, **settings)
