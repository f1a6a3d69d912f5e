"""The name of a store: a file path, or a URL that may hold a password."""

import re

# pathlib turns the two slashes into one, and that must not become a folder named for a password.
_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+://|postgres(ql)?:/)")
# Both reach as far as a badly escaped password could.
_BEFORE_HOST = re.compile(r":/[^:]*:(.*)@", re.DOTALL)
_IN_QUERY = re.compile(r"password=(.*)", re.DOTALL | re.IGNORECASE)


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def printable(text: str) -> str:
    """Hide any password in a database's name."""
    if not is_url(text):
        return text
    matches = (_BEFORE_HOST.search(text), _IN_QUERY.search(text))
    shown, position = "", 0
    for start, end in sorted(match.span(1) for match in matches if match):
        if start >= position:
            shown += f"{text[position:start]}***"
        position = max(position, end)
    return shown + text[position:]
