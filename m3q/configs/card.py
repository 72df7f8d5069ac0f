"""What `convert` and `eval` both know of a model card."""

import re

CARD_FILE, SOURCE_CARD_FILE = "README.md", "README.source.md"
PLOT_FILE, PLOT_SIGNATURE = "m3q-kl.png", b"Software\0m3q"
PLOT_LINK = f"![Mean KL against the size of the weights]({PLOT_FILE})"
SCORES_HEADING, SCORES_INTRODUCTION = "## Scores", "Measured by `m3q eval`."
TASKS_EXPLANATION = (
    "The candidate is this model. A reference answered the same questions, and the interval is then that of the "
    "difference. Lost and gained count the questions that only the reference, or only the candidate, got right."
)
KL_EXPLANATION = (
    "KL is how far this model's next-token distribution lies from the reference's, in nats a token, on the text that "
    "is named under Prompts. Lower is better, and only figures for the same text compare. The noise floor is the "
    "reference's distance from itself at another precision."
)
NO_SCORES = "None have been measured. `m3q eval --update-card` adds them here."
SCORE_COLUMNS = (
    "Task",
    "Metric",
    "Samples",
    "Reference",
    "Candidate",
    "Difference",
    "95% interval",
    "Lost / gained",
    "Prompts",
    "Against",
)
SCORES_HEADER = (f"| {' | '.join(SCORE_COLUMNS)} |", "|" + " --- |" * len(SCORE_COLUMNS))
SCORE_ROW = rf"\| `[^`|\n]*` \| `[^`|\n]*` \|(?: [^|\n]* \|){{{len(SCORE_COLUMNS) - 2}}}(?![^\r\n])"
_BREAK = r"\r?\n"
_PARAGRAPHS = "".join(f"(?:{re.escape(each)}{_BREAK * 2})?" for each in (TASKS_EXPLANATION, KL_EXPLANATION, PLOT_LINK))
# Exactly what m3q wrote. A card may have the user's own section under this heading, or the user's rows after these.
SCORES_SECTION = re.compile(
    rf"^{SCORES_HEADING}{_BREAK * 2}(?:{re.escape(NO_SCORES)}|{re.escape(SCORES_INTRODUCTION)}{_BREAK * 2}{_PARAGRAPHS}"
    rf"{_BREAK.join(map(re.escape, SCORES_HEADER))}(?P<rows>(?:{_BREAK}{SCORE_ROW})*))",
    re.MULTILINE,
)
FRONT_MATTER = re.compile(rf"\A\ufeff?---{_BREAK}(.*?\n)---[ \t]*(?![^\r\n])", re.DOTALL)
MODEL_INDEX_KEY = "model-index: # by m3q eval"
# Exactly what m3q wrote there too. If the user has added to it, it is the user's.
MODEL_INDEX = re.compile(
    rf'^{MODEL_INDEX_KEY}{_BREAK}- name: "[\w.-]*"{_BREAK}  results:{_BREAK}'
    rf"(?P<results>(?:  - \{{dataset: [^\r\n]*{_BREAK})+)(?![ \t]|- )",
    re.MULTILINE,
)


def without_scores(card: bytes) -> bytes:
    """The card as it was before `eval` added scores."""
    text = SCORES_SECTION.sub(f"{SCORES_HEADING}\n\n{NO_SCORES}", card.decode(errors="surrogateescape"), count=1)
    return MODEL_INDEX.sub("", text, count=1).encode(errors="surrogateescape")


def code_span(text: object) -> str:
    """Quote an untrusted name as Markdown code, so that it stays text even in a table's cell."""
    return "`" + "".join(char if char.isprintable() and char not in "`|" else "'" for char in str(text)) + "`"
