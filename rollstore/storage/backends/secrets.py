"""Keeping credentials out of messages. Servers echo keys and tokens in their refusals."""

import os
import re

_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_REFUSAL = re.compile(r"(?:<\?xml.*?)?<Error>.*?<Code>(\w+)</Code>.*", re.DOTALL)
_known: set[str] = set()


def remember(*secrets: str | None) -> None:
    _known.update(secret for secret in (*secrets, *map(os.environ.get, _VARIABLES)) if secret)


def hidden(text: str) -> str:
    """`text` without any credential that is known, and with only the code of a server's refusal."""
    text = _REFUSAL.sub(r"\1", text)
    for secret in sorted(_known, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return text
