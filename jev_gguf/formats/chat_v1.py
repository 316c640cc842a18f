"""The prompt format of the `letters-v1` readout. It is frozen: recorded results and users' stored files depend on it.

It differs from `ChatFormat` only in that a conversation in the state becomes chat turns, if the template renders them.
"""

import itertools
from collections.abc import Callable

from jev_gguf.formats.base import Format, Renderer, render_leading_media
from jev_gguf.formats.chat import ChatFormat
from jev_gguf.formats.chat_template import Turn, merge_turns
from jev_gguf.schema.request import Json, Question, Request

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class ChatV1Format(Format):
    def __init__(self, chat: ChatFormat) -> None:
        self.name, self.labels, self.question_first = chat.name, chat.labels, chat.question_first
        self._chat = chat

    def bind(self, request: Request) -> Renderer:
        chat = self._chat
        build_turns = None if self.question_first else self._find_turn_builder(request)
        if build_turns is None:
            return chat.bind(request)

        def render_prompt(question: Question) -> str:
            question_text = chat.prompt_template.render_question(question, self.labels.texts)
            return chat.chat_template.render(build_turns(question_text), chat.prompt_template.prefill)

        return render_prompt

    def _find_turn_builder(self, request: Request) -> Callable[[str], list[Turn]] | None:
        """Return a function that appends a question to the state's turns, or None if the template would drop a turn."""
        turns, template = _parse_turns(request.state), self._chat.chat_template
        if turns is None:
            return None
        media_turns = [("user", render_leading_media(request))] if request.leading_media else []
        leading_system_turns = list(itertools.takewhile(lambda turn: turn[0] == "system", turns))
        system_turns = merge_turns(self._chat.system_turns + leading_system_turns)
        *previous_turns, (_, last_text) = template.merge_system_turn(
            [*system_turns, *media_turns, *turns[len(leading_system_turns) :], ("user", "")]
        )

        def build_separate_turns(question_text: str) -> list[Turn]:
            return [*previous_turns, ("user", last_text + question_text)]

        def build_alternating_turns(question_text: str) -> list[Turn]:
            return merge_turns(build_separate_turns(question_text))

        for build_turns in (build_separate_turns, build_alternating_turns):
            if template.can_render(build_turns("probe")):
                return build_turns
        return None


def _parse_turns(state: Json) -> list[Turn] | None:
    """Convert `state` to turns. Return None if that would lose content, in which case it is rendered as JSON."""
    messages = state["messages"] if isinstance(state, dict) and list(state) == ["messages"] else state
    if not isinstance(messages, list) or not messages:
        return None
    turns = []
    for message in messages:
        if not isinstance(message, dict) or message.keys() != {"role", "content"} or str(message["role"]) not in _ROLES:
            return None
        content = message["content"]
        if not isinstance(content, list):
            content = ["" if content is None else content]
        parts = [
            part["text"] if isinstance(part, dict) and part.keys() == {"type", "text"} else part for part in content
        ]
        if not all(isinstance(part, str) for part in parts):
            return None
        turns.append((_ROLES[message["role"]], "\n".join(parts)))
    return turns
