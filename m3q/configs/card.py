"""What `convert` and `eval` both know of a model card."""

CARD_FILE = "README.md"
SCORES_HEADING = "## Scores"


def code_span(text: object) -> str:
    """Names come from untrusted files, and stay text, even in a table's cell."""
    return "`" + "".join(char if char.isprintable() and char not in "`|" else "'" for char in str(text)) + "`"
