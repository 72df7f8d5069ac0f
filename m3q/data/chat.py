"""A conversation as the text the model would see, with nothing of it lost."""

import json
import re
from datetime import date
from functools import cached_property
from typing import Any

from m3q.data.rows import Chat

# Some templates print today's date. A run resumed tomorrow must get the same tokens.
_TODAY = date(2025, 1, 15)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def on_day(template: str, day: date) -> str:
    """The template with its clock stopped."""
    return _CLOCK.sub(lambda call: call[1] + day.strftime(call[2]) + call[1], template)


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.exists = bool(getattr(tokenizer, "chat_template", None))

    def render(self, chat: Chat) -> str | None:
        """The templated text; None if there is no template or it refuses this conversation."""
        if not self.exists:
            return None
        text = self._with_reasoning(chat) if self._knows_tools else None
        return text or self._with_reasoning(_tools_as_text(chat))

    @cached_property
    def _knows_tools(self) -> bool:
        """Templates skip what they don't know in silence, so try one call and look for its parts."""
        call = {"type": "function", "function": {"name": "probe", "arguments": {"key": "the-argument"}}}
        tool = {
            "name": "probe",
            "description": "the-tool",
            "parameters": {"type": "object", "properties": {}},
        }
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "the-result"},
        ]
        text = self._apply(messages, [{"type": "function", "function": tool}]) or ""
        return all(part in text for part in ("the-tool", "the-argument", "the-result"))

    def _with_reasoning(self, chat: Chat) -> str | None:
        text = self._apply(chat.messages, chat.tools)
        if text is None:
            return None
        # Templates drop the reasoning of earlier turns, even from inside the content. The model did
        # produce those tokens, so they pass through the template as a marker and are put back.
        lost: dict[str, str] = {}
        messages = []
        for index, message in enumerate(chat.messages):
            if message.get("reasoning_content", "") not in text:
                marker = f"\ue000{index}\ue001"
                lost[marker] = _thought(message)
                message = {**message, "content": marker + message["content"]}
                del message["reasoning_content"]
            messages.append(message)
        if lost and (marked := self._apply(messages, chat.tools)):
            text = marked
            for marker, thought in lost.items():
                text = text.replace(marker, thought)
        return text

    def _apply(self, messages: list[dict[str, Any]], tools: list[Any]) -> str | None:
        try:
            source = on_day(self._tokenizer.get_chat_template(tools=tools or None), _TODAY)
            return self._tokenizer.apply_chat_template(
                messages, tools=tools or None, chat_template=source, tokenize=False
            )
        except Exception:  # a template is a program, and may raise anything; the caller counts these rows
            return None


def plain_text(chat: Chat) -> str:
    turns = _tools_as_text(chat).messages
    return "\n\n".join(f"{turn['role'].capitalize()}: {_thought(turn)}{turn['content']}" for turn in turns)


def _thought(message: dict[str, Any]) -> str:
    reasoning = message.get("reasoning_content")
    return f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""


def _tools_as_text(chat: Chat) -> Chat:
    """The same conversation in system, user and assistant turns alone."""
    messages = []
    for message in chat.messages:
        message = dict(message)
        calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.pop("tool_calls", [])]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool" and "<tool_response>" not in message["content"]:
            message["content"] = f"<tool_response>{message['content']}</tool_response>"
        if message["role"] not in ("system", "assistant"):
            message["role"] = "user"
        messages.append(message)
    if chat.tools:
        system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
        listing = "\n".join(map(_json, chat.tools))
        messages.insert(0, {"role": "system", "content": f"{system}You can call these tools:\n{listing}"})
    return Chat(messages)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
