"""A conversation as the text that the model would see, with nothing of it lost, and where each turn starts."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from m3q.data import sandbox
from m3q.data.messages import Message
from m3q.data.rows import Chat
from m3q.data.sandbox import TemplateFault, TemplateRefusal
from m3q.errors import InputError

# Some templates print today's date. A run resumed tomorrow must get the same tokens.
_TODAY = date(2025, 1, 15)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Passed through the template to show where a message ends, or where its reasoning belongs.
_END, _REASONING = "zQend{}Qz", "zQthought{}Qz"
_ENDS = re.compile(_END.format(r"(\d+)"))

_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"key": "the-argument"}}}
_TOOL = {"name": "probe", "description": "the-tool", "parameters": {"type": "object", "properties": {}}}
PROBE = Chat(
    [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "the-result"},
    ],
    [{"type": "function", "function": _TOOL}],
)


class Rendered(NamedTuple):
    text: str
    starts: list[int]  # of each message's turn. What precedes the first is the template's preamble.


def on_day(template: str, day: date) -> str:
    """The template with its clock stopped."""
    return _CLOCK.sub(lambda call: call[1] + day.strftime(call[2]) + call[1], template)


def apply_template(
    tokenizer: Any,
    template: str,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: list[Any] | None = None,
    add_generation_prompt: bool = False,
    continue_final_message: bool = False,
) -> str:
    """`tokenizer.apply_chat_template`, within the sandbox's limits. Raises TemplateRefusal if the template raises."""
    turns, end = [dict(message) for message in messages], _END.format("") + " "
    if continue_final_message:
        turns[-1]["content"] += end
    variables = {"messages": turns, "tools": tools, "documents": None, "add_generation_prompt": add_generation_prompt}
    try:
        text = sandbox.render(template, tokenizer.special_tokens_map | variables)
    except TemplateFault as fault:
        raise InputError(f"The chat template {fault}. Copy it again from the original model.") from None
    if not continue_final_message:
        return text
    if end.strip() not in text:
        raise TemplateRefusal("it drops the message that is to be continued")
    # A template that trims the space after the mark would trim the message's own too.
    return text.rpartition(end)[0] if end in text else text.rpartition(end.strip())[0].rstrip()


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.exists = bool(getattr(tokenizer, "chat_template", None))

    def render(self, chat: Chat) -> Rendered | None:
        """Render a conversation. None if there is no template, or it refuses this one or would drop a turn of it."""
        if not self.exists:
            return None
        messages, tools = chat.messages, chat.tools
        if self._knows_tools:
            messages = _without_stray_results(messages)
        else:
            messages, tools = [_tools_as_text(message) for message in messages], []
        listing = [] if self._knows_tools else chat.tools
        # Most templates take one system message, at the start, and skip any other. Some take none.
        for kept in (len(messages), 1, 0):
            turns = [m | {"role": "user"} if m["role"] == "system" and i >= kept else m for i, m in enumerate(messages)]
            marked = [_marked(message, index) for index, message in enumerate(turns)]
            text = self._with_reasoning(_with_listing(marked, listing), tools)
            if text and (rendered := self._located(text, turns)):
                return rendered
        return None

    @cached_property
    def _knows_tools(self) -> bool:
        """Templates skip what they don't know in silence, so try one call and look for its parts."""
        text = self._apply(PROBE.messages, PROBE.tools) or ""
        return all(part in text for part in ("the-tool", "the-argument", "the-result"))

    def _with_reasoning(self, messages: list[Message], tools: list[Any]) -> str | None:
        text = self._apply(messages, tools)
        if text is None:
            return None
        # Templates drop the reasoning of earlier turns, even from inside the content. The model did
        # produce those tokens, so they pass through the template as a marker and are put back.
        lost: dict[str, str] = {}
        marked = []
        for index, message in enumerate(messages):
            if message.get("reasoning_content", "") not in text:
                lost[marker := _REASONING.format(index)] = _thought(message)
                message = {**message, "content": marker + message["content"]}
                del message["reasoning_content"]
            marked.append(message)
        if lost and (again := self._apply(marked, tools)):
            return re.sub(_REASONING.format(r"\d+"), lambda marker: lost.get(marker[0], marker[0]), again)
        return text

    def _apply(self, messages: list[Message], tools: list[Any]) -> str | None:
        try:
            template = on_day(self._tokenizer.get_chat_template(tools=tools or None), _TODAY)
            return apply_template(self._tokenizer, template, messages, tools=tools or None)
        except (TemplateRefusal, ValueError):  # the latter is for several templates with no default
            return None

    def _located(self, marked: str, messages: list[Message]) -> Rendered | None:
        """Take the marks out. A turn starts after the last EOS before its text, or else where the last one ended."""
        parts = _ENDS.split(marked)
        text, ends, position = "".join(parts[::2]), dict[int, int](), 0
        for before, index in zip(parts[::2], parts[1::2], strict=False):
            ends.setdefault(int(index), position := position + len(before))
        eos, starts, last = self._tokenizer.eos_token, [], 0
        for index, message in enumerate(messages):
            if index not in ends and (message["content"].strip() or "tool_calls" in message):
                return None
            end = max(ends.get(index, last), last)
            found = text.rfind(eos, last, max(last, end - len(message["content"].strip()))) if eos else -1
            start = found + len(eos) if found >= 0 else last
            starts.append(start + (found >= 0 and text.startswith("\n", start)))
            last = max(end, starts[-1])
        return Rendered(text, starts)


def plain_text(chat: Chat) -> Rendered:
    turns = _with_listing([_tools_as_text(message) for message in chat.messages], chat.tools)
    text, starts = "", []
    for turn in turns:
        starts.append(len(text))
        text += f"{turn['role'].capitalize()}: {_thought(turn)}{turn['content']}\n\n"
    return Rendered(text[:-2], starts[-len(chat.messages) :])


def _marked(message: Message, index: int) -> Message:
    """Copy a message with a mark after its text, or else after the name of its last call."""
    mark, said = _END.format(index), message["content"].rstrip()
    if said:
        return message | {"content": said + mark + message["content"][len(said) :]}
    if "tool_calls" not in message:
        return message
    *calls, last = message["tool_calls"]
    function = last["function"] | {"name": last["function"]["name"] + mark}
    return message | {"tool_calls": [*calls, last | {"function": function}]}


def _thought(message: Message) -> str:
    reasoning = message.get("reasoning_content")
    return f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""


def _without_stray_results(messages: list[Message]) -> list[Message]:
    """Turn a result whose call the log has lost into a user's turn: MiniMax's templates raise on it."""
    turns, has_called = [], False
    for message in messages:
        if message["role"] == "assistant":
            has_called = "tool_calls" in message
        turns.append(message | {"role": "user"} if message["role"] == "tool" and not has_called else message)
    return turns


def _tools_as_text(message: Message) -> Message:
    """Write tool calls as plain text, for a template that has no syntax for them."""
    message = dict(message)
    calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.pop("tool_calls", [])]
    message["content"] = "\n".join(filter(None, [message["content"], *calls]))
    if message["role"] == "tool":
        message |= {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    return message


def _with_listing(messages: list[Message], tools: list[Any]) -> list[Message]:
    if not tools:
        return messages
    listing = "You can call these tools:\n" + "\n".join(map(_json, tools))
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{listing}"}, *messages[1:]]
    return [{"role": "system", "content": listing}, *messages]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
