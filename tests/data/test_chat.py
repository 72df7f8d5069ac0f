import pytest

from m3q.data.chat import ChatTemplate
from m3q.data.rows import parse_row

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
    assert ChatTemplate(tokenizer).render(parse_row(AGENT, "here")) == (
        "[has Adds.][user]2+2?[assistant]<think>\nUse the tool.\n</think>\n\nadd:to=2"
        "[tool]4[assistant](It said 4.)Four."
    )


def test_template_that_ignores_tools_and_reasoning_gets_them_as_text(tokenizer):
    assert ChatTemplate(tokenizer).render(parse_row(AGENT, "here")) == (
        "<s>[system]You can call these tools:\n"
        '{"type": "function", "function": {"name": "add", "description": "Adds."}}</s>[user]2+2?</s>'
        "[assistant]<think>\nUse the tool.\n</think>\n\n"
        '<tool_call>{"name": "add", "arguments": {"to": 2}}</tool_call></s>'
        "[user]<tool_response>4</tool_response></s>[assistant]<think>\nIt said 4.\n</think>\n\nFour.</s>"
    )


def test_template_that_prints_the_date_gives_the_same_text_every_day(tokenizer):
    tokenizer.chat_template = """{{ "Today: " + strftime_now('%B %d, %Y') }}"""
    assert ChatTemplate(tokenizer).render(parse_row(AGENT, "here")) == "Today: January 15, 2025"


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
