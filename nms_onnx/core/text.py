"""Keeping users' text as text."""


def escape_controls(text: object) -> str:
    """`text` on one line, with control characters spelled out as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
