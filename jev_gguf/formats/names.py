"""The prompt format of the `names` readout, which lists no options and scores each option's name as a continuation."""

import re

from jev_gguf.formats.base import DEFAULT_INSTRUCTIONS, Format, Renderer, as_stripped_text, render_state
from jev_gguf.formats.chat import ChatFormat
from jev_gguf.schema import limits
from jev_gguf.schema.request import Question, Request

REVISION = 1  # increment on any change to the continuations or to their scoring
_NUMBER_OR_LETTER = re.compile(r"\d+|\b[A-Za-z]\b")
_CATCH_ALL_NAMES = frozenset(
    {"other", "others", "something else", "anything else", "misc", "miscellaneous", "unrelated", "out of scope"}
    | {"none", "none of these", "none of the above", "neither", "unknown", "n/a", "not applicable"}
)


class NamesFormat(Format):
    def __init__(self, chat: ChatFormat) -> None:
        self.name, self.labels = chat.name, chat.labels
        self._chat_template = chat.chat_template
        # Image options and linear probes use `chat`'s prompts, so the fingerprint must cover its settings too.
        self.revision = f"names {REVISION}; {chat.name}, {chat.revision}, question first: {chat.question_first}"

    @property
    def max_options(self) -> int:
        return limits.MAX_OPTIONS

    def bind(self, request: Request) -> Renderer:
        state = render_state(request)

        def render_prompt(question: Question) -> str:
            # Vision models are trained on yes/no questions that end with this suffix.
            suffix = "\nAnswer yes or no." if request.media and question.type == "noul" else ""
            user_text = f"{state}\nQuestion: {render_question(question)}{suffix}"
            return self._chat_template.render([("user", user_text)], "Answer:")

        return render_prompt


def render_question(question: Question) -> str:
    """Return the instructions. For a noul, append the option descriptions, as its continuations are only Yes and No."""
    lines = [as_stripped_text(question.instructions) or DEFAULT_INSTRUCTIONS[question.type]]
    if question.type == "noul":
        for answer_word, option in zip(("Yes", "No"), question.options, strict=True):
            if description := as_stripped_text(option.description):
                lines.append(f"{answer_word}: {description}")
    return "\n".join(lines)


def get_continuation_texts(question: Question) -> list[list[str]]:
    """Return the continuations to score for each option: its name and its description, separately.

    A catch-all option such as "other" gets an empty list, because its name is an unlikely continuation of any state.
    """
    if question.type == "noul":
        return [["Yes"], ["No"]]
    names = [option.key.replace("_", " ").strip() for option in question.options]
    skip_names = question.type == "score" or _is_enumeration(names)
    texts = []
    for name, option in zip(names, question.options, strict=True):
        description = as_stripped_text(option.description)
        if not description or description == name:
            texts.append([name])
        else:
            texts.append([description] if skip_names else [name, description])
    catch_all_indices = [
        index
        for index, continuations in enumerate(texts)
        if continuations[0].casefold().rstrip(".") in _CATCH_ALL_NAMES
    ]
    # Two catch-all options without continuations would tie, so clear the list only if there is exactly one such option.
    if question.type == "choice" and len(catch_all_indices) == 1 and len(texts) > 1:
        texts[catch_all_indices[0]] = []
    return texts


def _is_enumeration(names: list[str]) -> bool:
    """Return whether `names` differ only by a number or a letter, like `opt_1` and `opt_2`, or `A` and `B`."""
    return len({_NUMBER_OR_LETTER.sub("", name) for name in names}) == 1
