"""Messages, tools and tool calls in the one form that chat templates take, from the forms that logs have."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from m3q.errors import InputError

Message = dict[str, Any]  # role and content; maybe reasoning_content and tool_calls

_SPEAKERS = {
    "system": ("developer", "root"),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"),
    "tool": ("function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLES = {name: role for role, others in _SPEAKERS.items() for name in (role, *others)}
# Items of OpenAI's Responses API, which have a type and no role.
_ITEMS = ("function_call", "function_call_output", "reasoning")
_BLOCKS = ("thinking", "redacted_thinking", "tool_use", "tool_result")
_MEDIA = re.compile("image|audio|video|file|document")
# A template that opens the reasoning itself leaves only the closing tag in the reply.
_THOUGHT = re.compile(r"\s*+(?:<(?:mm:)?think>|(?!.*<(?:mm:)?think>))(.*?)</(?:mm:)?think>\s*", re.DOTALL)
_M3_PREFIX = "]<]minimax[>["


def _element(opening: str, closing: str) -> re.Pattern[str]:
    """The body stops at a second opening, so that unclosed tags cost linear time."""
    bare = re.sub(r"\((?!\?)", "(?:", opening)
    return re.compile(f"{opening}((?:(?!{bare}|{closing}).)*+){closing}", re.DOTALL)


_CALL = _element("<(?:minimax:)?tool_call>", "</(?:minimax:)?tool_call>")
_RESULT = _element("<tool_response>", "</tool_response>")
_TOOL_LIST = _element("<tools>", "</tools>")
_INVOKE = _element(r'<(?:invoke name|function)="?([\w.:/-]{1,200})"?>', "</(?:invoke|function)>")
_PARAMETER = _element(r'<parameter(?: name)?="?([^">]{1,200})"?>', "</parameter>")
_M3_TAG = re.compile(re.escape(_M3_PREFIX) + r"<(/?)([^<>]{1,200})>")


def field_name(key: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def is_blank(value: Any) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        any(field_name(key) in ("role", "from") for key in value) or value.get("type") in _ITEMS
    )


def literal(text: str) -> Any:
    """The value that `text` spells in JSON or, as pandas writes a cell, in Python. None if it spells none."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return None


def nested(value: Any, name: str, where: str) -> Any:
    """Parse a list or object that a table holds as text."""
    if not isinstance(value, str):
        return value
    if (parsed := literal(value)) is None:
        raise InputError(f"{where}: {name} holds {value[:40]!a}, not a list. Write it as a JSON list.")
    return parsed


def text_of(value: Any, name: str, where: str) -> str:
    """The text of a string, a number or a list of parts. Images and audio have none."""
    if value is None:
        return ""
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, list):
        parts = (part for part in value if part is not None and not _has_no_text(part))
        return "\n".join(text_of(part, name, where) for part in parts)
    if isinstance(value, dict):
        if isinstance(text := value.get("text", value.get("refusal")), str):
            return text
        raise InputError(f"{where}: {name} holds an object ({listed(value)}), not text. Store it as a string.")
    raise InputError(f"{where}: {name} holds {type(value).__name__}, not text. Store it as a string.")


def _has_no_text(part: Any) -> bool:
    if not isinstance(part, dict) or isinstance(part.get("text"), str):
        return False
    return part.get("type") in _BLOCKS or bool(_MEDIA.search(str(part.get("type") or list(part))))


def listed(fields: Any) -> str:
    return ", ".join(ascii(key)[:40] for key in list(fields)[:12])


def read_messages(turns: Any, where: str) -> list[Message]:
    if not isinstance(turns, list) or not all(map(is_message, turns)):
        raise InputError(f'{where}: not every message has a role. Write [{{"role": "user", "content": "..."}}, ...].')
    messages: list[Message] = []
    for fields in (part for turn in turns for part in _without_blocks(turn)):
        for message in _with_results(_message(fields, where)):
            if messages and _continues(messages[-1], message):
                messages[-1] = _joined(messages[-1], message)
            else:
                messages.append(message)
    return messages


def _continues(last: Message, message: Message) -> bool:
    """Whether a message continues the reply before it: some logs write reasoning, text and calls apart."""
    is_part = "tool_calls" in message or "tool_calls" in last or not last["content"]
    return last["role"] == message["role"] == "assistant" and is_part


def _joined(first: Message, second: Message) -> Message:
    joined = first | second
    for key in ("content", "reasoning_content"):
        if first.get(key) and key in second:
            joined[key] = "\n".join(filter(None, [first[key], second[key]]))
    if "tool_calls" in joined:
        joined["tool_calls"] = first.get("tool_calls", []) + second.get("tool_calls", [])
    return joined


def _without_blocks(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Anthropic's API keeps reasoning, calls and results among the content's parts, and the Responses API as items."""
    fields = {field_name(key): value for key, value in turn.items()}
    if not fields.get("role") and (kind := fields.get("type")) in _ITEMS:
        if kind == "function_call":
            return [{"role": "assistant", "tool_calls": [fields]}]
        if kind == "reasoning":
            return [{"role": "assistant", "reasoning": fields.get("content") or fields.get("summary"), "content": ""}]
        return [{"role": "tool", "content": fields.get("output")}]
    parts = fields.get("content")
    if not isinstance(parts, list):
        return [fields]

    def blocks(kind: str) -> list[dict[str, Any]]:
        return [part for part in parts if isinstance(part, dict) and part.get("type") == kind]

    if thoughts := blocks("thinking"):
        fields["reasoning_content"] = [part.get("thinking") for part in thoughts]
    if calls := blocks("tool_use"):
        fields["tool_calls"] = [{"name": part.get("name"), "arguments": part.get("input")} for part in calls]
    results = [{"role": "tool", "content": part.get("content")} for part in blocks("tool_result")]
    return results if len(results) == len(parts) > 0 else [*results, fields]


def _message(fields: dict[str, Any], where: str) -> Message:
    role = field_name(fields.get("role") or fields.get("from"))
    bodies = [fields[name] for name in ("content", "value", "text", "refusal") if name in fields]
    calls = fields.get("tool_calls") or fields.get("function_call")
    thoughts = (fields.get(name) for name in ("reasoning_content", "reasoning", "thinking", "reasoning_details"))
    reasoning = next(filter(None, thoughts), None)
    if not bodies and not calls and not reasoning:
        raise InputError(f'{where}: a message from {role!a:.40} has no content. Put its text in "content".')
    body = next((body for body in bodies if body is not None), None)
    if role in ("function_call", "tool_call"):  # ShareGPT's way to write a call
        role, body, calls = "assistant", "", body
    if role not in _ROLES:  # a template would drop the turn in silence
        raise InputError(f"{where}: the role {role!a:.40} is not known. Use one of {', '.join(_SPEAKERS)}.")
    role = _ROLES[role]
    content = (
        json.dumps(body, ensure_ascii=False, default=str) if _is_data(body, role) else text_of(body, "content", where)
    )

    calls = nested(calls or [], "tool_calls", where)
    calls = calls if isinstance(calls, list) else [calls]
    if role == "assistant":
        if not reasoning and "think>" in content and (thought := _THOUGHT.match(content)):
            reasoning, content = thought[1], content[thought.end() :]
        content, written = _without_calls(content)
        calls = calls or written  # a log that has both has each call twice
    message: Message = {"role": role, "content": content}
    if isinstance(reasoning, list):  # encrypted reasoning has no text
        reasoning = [part.get("text") or part.get("summary") if isinstance(part, dict) else part for part in reasoning]
    if reasoning := text_of(reasoning, "reasoning", where).strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_call(call, where) for call in calls]
    return message


def _is_data(body: Any, role: str) -> bool:
    """Whether content is JSON that the model saw or wrote, such as a tool's result, and not a list of parts."""
    if isinstance(body, dict):
        return body.get("type") != "text"
    are_parts = isinstance(body, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and (isinstance(part.get("text"), str) or _has_no_text(part)))
        for part in body
    )
    return role == "tool" and isinstance(body, list) and not are_parts


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError(f'{where}: a tool call has no name. Write {{"name": "...", "arguments": {{...}}}}.')
    arguments: Any = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {})
    # API logs hold the arguments as a string; templates loop over them as an object.
    parsed = literal(arguments) if isinstance(arguments, str) else arguments
    arguments = parsed if isinstance(parsed, dict) else {"input": arguments}
    return {"type": "function", "function": {"name": str(function["name"]), "arguments": arguments}}


def _without_calls(content: str) -> tuple[str, list[Any]]:
    """Take out the calls that are written in some model's syntax. What does not parse as a call stays text."""
    calls: list[Any] = []

    def take(block: re.Match[str]) -> str:
        calls.extend(found := _written_calls(block[1]))
        return "" if found else block[0]

    rest = _CALL.sub(take, content) if "tool_call>" in content else content
    return (rest.replace(_M3_PREFIX, "").strip(), calls) if calls else (content, [])


def _written_calls(text: str) -> list[Any]:
    if invoked := _INVOKE.findall(text):
        return [{"name": name, "arguments": _xml_arguments(body)} for name, body in invoked]
    values = _values(text)
    return values if all(isinstance(value, dict) and value.get("name") for value in values) else []


def _xml_arguments(body: str) -> dict[str, Any]:
    if _M3_PREFIX not in body:
        return {name: value.strip("\n") for name, value in _PARAMETER.findall(body)}
    # M3 nests an element for each key, and an <item> for each member of a list.
    levels: list[list[tuple[str, Any]]] = [[]]
    end = 0
    for tag in _M3_TAG.finditer(body):
        if not tag[1]:
            levels.append([])
        elif len(levels) > 1:
            members = levels.pop()
            value = [item for _, item in members] if all(key == "item" for key, _ in members) else dict(members)
            levels[-1].append((tag[2], value or body[end : tag.start()]))
        end = tag.end()
    return dict(levels[0])


def _values(text: str) -> list[Any]:
    """Parse one value, a list of them, or one on each line."""
    if (whole := literal(text)) is not None:
        return whole if isinstance(whole, list) else [whole]
    # Hermes' data spells some of the line ends around a call as \n.
    lines = (line.strip().removeprefix("\\n").removesuffix("\\n") for line in text.split("\n"))
    return [literal(line.removeprefix("<tool>").removesuffix("</tool>")) for line in lines if line]


def _with_results(message: Message) -> Iterator[Message]:
    """Split a turn that starts with <tool_response> blocks into those results, and whatever else it says."""
    content = message["content"]
    if message["role"] not in ("user", "tool") or not content.lstrip().startswith("<tool_response>"):
        yield message
        return
    yield from ({"role": "tool", "content": result.strip()} for result in _RESULT.findall(content))
    if rest := _RESULT.sub("", content).strip():
        yield message | {"content": rest}


def read_tools(tools: Any, messages: list[Message], where: str) -> list[Any]:
    """The tools as OpenAI's chat API lists them. Any that the system prompt lists in <tools> are taken out of it."""
    tools = nested(tools or [], "tools", where)
    tools = [nested(tool, "tools", where) for tool in (tools if isinstance(tools, list) else [tools])]
    if messages[0]["role"] == "system" and "<tools>" in (prompt := messages[0]["content"]):
        written = [tool for listing in _TOOL_LIST.findall(prompt) for tool in _values(listing)]
        if written and all(isinstance(tool, dict) and ("name" in tool or "function" in tool) for tool in written):
            tools, messages[0]["content"] = tools or written, _without_tool_section(prompt)
            if not messages[0]["content"] and messages[1:]:
                del messages[0]
    return [_tool(tool, where) for tool in tools]


def _without_tool_section(prompt: str) -> str:
    """Drop a system prompt's tool section, which teaches another model's syntax. The template writes its own."""
    first = prompt.index("<tools>")
    start = prompt.rfind("# Tools\n", 0, first)
    if start < 0:
        start = max(prompt.rfind(". ", 0, first), prompt.rfind("\n", 0, first)) + 1
    end = max(tag.end() for tag in re.finditer(r"</(tools|(minimax:)?tool_call)>", prompt))
    return "\n\n".join(filter(None, [prompt[:start].rstrip("# \n"), prompt[end:].strip()]))


def _tool(tool: Any, where: str) -> dict[str, Any]:
    if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
        return {"type": "function", "function": tool["function"]}
    if not isinstance(tool, dict) or not (name := tool.get("name") or tool.get("type")):
        raise InputError(f'{where}: a tool has no name. Write {{"name": "...", "parameters": {{...}}}}.')
    renamed = {"parameters" if key in ("input_schema", "inputSchema") else key: value for key, value in tool.items()}
    kept = {key: value for key, value in renamed.items() if key not in ("type", "cache_control") and value is not None}
    return {"type": "function", "function": kept | {"name": name}}
