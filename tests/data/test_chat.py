import json

import pytest

from m3q.convert.verify.tokenizer import _require_template
from m3q.data import sandbox
from m3q.data.chat import ChatTemplate, apply_template
from m3q.data.rows import parse_row
from m3q.errors import InputError

# Like MiniMax's: it knows tools, and keeps only the last turn's reasoning.
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}[has {{ tool.function.description }}]{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}{% for key, value in call.function.arguments.items() %}"
    "{{ call.function.name }}:{{ key }}={{ value }}{% endfor %}{% endfor %}{% endfor %}"
)
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"to": 2}'}}
AGENT = {
    "tools": [{"type": "function", "function": {"name": "add", "description": "Adds."}}],
    "messages": [
        {"role": "user", "content": "2+2?"},
        {"role": "assistant", "content": None, "reasoning_content": "Use the tool.", "tool_calls": [CALL]},
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "<think>It said 4.</think>Four."},
    ],
}


def test_template_that_knows_tools_renders_them_and_early_reasoning_survives(tokenizer):
    tokenizer.chat_template = TOOL_TEMPLATE
    assert ChatTemplate(tokenizer).render(parse_row(AGENT, "here")).text == (
        "[has Adds.][user]2+2?[assistant]<think>\nUse the tool.\n</think>\n\nadd:to=2"
        "[tool]4[assistant](It said 4.)Four."
    )


def test_template_that_ignores_tools_and_reasoning_gets_them_as_text(tokenizer):
    assert ChatTemplate(tokenizer).render(parse_row(AGENT, "here")).text == (
        "<s>[system]You can call these tools:\n"
        '{"type": "function", "function": {"name": "add", "description": "Adds."}}</s>[user]2+2?</s>'
        "[assistant]<think>\nUse the tool.\n</think>\n\n"
        '<tool_call>{"name": "add", "arguments": {"to": 2}}</tool_call></s>'
        "[user]<tool_response>4</tool_response></s>[assistant]<think>\nIt said 4.\n</think>\n\nFour.</s>"
    )


def test_template_that_prints_the_date_gives_the_same_text_every_day(tokenizer):
    tokenizer.chat_template = """{{ "Today: " + strftime_now('%B %d, %Y') }}""" + TOOL_TEMPLATE
    assert ChatTemplate(tokenizer).render(parse_row(AGENT, "here")).text.startswith("Today: January 15, 2025")


def test_template_that_emits_bos_gives_one_bos(load, jsonl, tokenizer):
    ids = load(jsonl([{"question": "What is two and two?", "answer": "Four."}])).windows[0]
    assert tokenizer.decode(ids) == "<s>[user]What is two and two?</s>[assistant]Four.</s>"


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "there is no chat template"), ("{{ raise_exception('no') }}", "the chat template refuses them")],
)
def test_chat_without_a_working_template_is_plain_text_and_says_so(load, jsonl, tokenizer, said, template, cause):
    tokenizer.chat_template = template
    ids = load(jsonl([{"question": "What is two and two?", "answer": "Four."}])).windows[0]
    assert tokenizer.decode(ids) == "<s>User: What is two and two?\n\nAssistant: Four.</s>"
    assert f"Calibration: 1 chat rows are written as plain text, as {cause}." in said


# It makes the demands of MiniMax's: wrapped tools, arguments as an object, no result without a call, one system turn.
STRICT = (
    "{% for tool in tools or [] %}[has {{ tool.function | tojson }}]{% endfor %}{% set last = namespace(calls=[]) %}"
    "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
    "{% if m.role == 'tool' and not last.calls %}{{ raise_exception('no call') }}{% endif %}"
    "{% if m.role == 'assistant' %}{% set last.calls = m.tool_calls or [] %}{% endif %}"
    "[{{ m.role }}]{{ m.reasoning_content or '' }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ '@' + call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}{% endfor %}"
    "{{ eos_token }}{% endfor %}"
)
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
NATIVE = f"[has {json.dumps(TOOL)}][user]2+2?</s>[assistant]@add to=2</s>[tool]4</s>[assistant]Four.</s>"
M3 = "]<]minimax[>["


def agent(call, result=None, system=(), **fields):
    turns = [{"role": "user", "content": "2+2?"}, call, result or {"role": "tool", "content": "4"}]
    return {"messages": [*system, *turns, {"role": "assistant", "content": "Four."}], **(fields or {"tools": [TOOL]})}


def says(text, role="assistant"):
    return {"role": role, "content": text}


CALLED = {"role": "assistant", "tool_calls": [CALL]}
HERMES = f"Signatures are within <tools></tools> tags.\n<tools>\n{[TOOL]}\n</tools>\nUse <tool_call>..</tool_call>"


@pytest.mark.parametrize(
    "row",
    [
        agent(CALLED),
        agent(CALLED, tools=json.dumps([{"type": "function", **TOOL}])),
        agent(CALLED, tools=[{"name": "add", "description": "Adds.", "input_schema": {"type": "object"}}]),
        agent({"role": "assistant", "function_call": CALL["function"]}, says("4", "function"), functions=[TOOL]),
        agent(says('<tool_call>\n{"name": "add", "arguments": {"to": 2}}\n</tool_call>')),
        agent(
            says("<tool_call>{'arguments': {'to': 2}, 'name': 'add'}</tool_call>"),
            says("<tool_response>\n4\n</tool_response>", "user"),
            [says(HERMES, "system")],
            id=1,
        ),
        agent(says("<tool_call>\n<function=add>\n<parameter=to>\n2\n</parameter>\n</function>\n</tool_call>")),
        agent(
            says(
                '<minimax:tool_call><invoke name="add"><parameter name="to">2</parameter></invoke></minimax:tool_call>'
            )
        ),
        agent(says(f'{M3}<tool_call>\n{M3}<invoke name="add">{M3}<to>2{M3}</to>{M3}</invoke>\n{M3}</tool_call>')),
        agent({"type": "function_call", **CALL["function"]}, {"type": "function_call_output", "output": "4"}),
    ],
)
def test_tools_and_calls_come_out_in_the_models_own_syntax(tokenizer, row):
    tokenizer.chat_template = STRICT
    assert ChatTemplate(tokenizer).render(parse_row(row, "here")).text == NATIVE


def test_turns_that_the_template_would_drop_or_refuse_are_kept(tokenizer):
    tokenizer.chat_template = STRICT
    turns = [says("A", "system"), says("B", "developer"), says("stray", "tool"), CALLED]
    text, starts = ChatTemplate(tokenizer).render(parse_row(turns, "here"))
    assert [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)] == [
        "[system]A</s>",
        "[user]B</s>",
        "[user]stray</s>",
        "[assistant]@add to=2</s>",
    ]


@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": True}, {"continue_final_message": True}])
@pytest.mark.parametrize("body", ["m.content", "m.content | trim"])
def test_sandbox_renders_as_transformers_does(tokenizer, options, body):
    template = (
        "{{ bos_token }}{{ tools | tojson(indent=1) }}\n  {% for m in messages %}\n"
        f"{{%- generation %}}<{{{{ {body} }}}}>{{% endgeneration %}}\n"
        "{% if loop.index > 5 %}{% break %}{% endif %}{% endfor %}{{ add_generation_prompt }}{{ documents }}\n"
    )
    messages, tools = [says("é <b>", "user"), says("So ")], [{"name": "<é>"}]
    expected = tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False, **options)
    assert apply_template(tokenizer, template, messages, tools=tools, **options) == expected


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "runs for more than"),
        ("{{ 'a' * 10**11 }}", "takes more than the limit of 1 GiB"),
        ("{{ 'a' * 10**6 }}", "writes more than the limit"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "loops past"),
    ],
)
def test_template_past_a_limit_is_refused_and_the_next_one_works(load, jsonl, tokenizer, template, limit):
    tokenizer.chat_template = template
    with pytest.raises(InputError, match=f"The chat template {limit}"):
        load(jsonl([AGENT]))
    assert sandbox.render("{{ a }}", {"a": 1}) == "1"


def test_verify_runs_the_template(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(STRICT)
    _require_template(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% if tools %}{{ messages[0].content * 10**11 }}{% endif %}")
    with pytest.raises(InputError, match=r"in chat_template\.jinja takes more than the limit"):
        _require_template(tmp_path)
