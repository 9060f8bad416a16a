"""Finding the credentials in a URL or in headers, and keeping them out of text."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote, unquote_plus, urlsplit

_CREDENTIAL = re.compile(r"key|token|auth|secret|pass|sig|code|credential|cookie", re.IGNORECASE)
_SCHEME = re.compile(r"^(bearer|basic|token) +", re.IGNORECASE)
_LONG = 8


def credentials(url: str = "", named: Mapping[str, str] | None = None) -> set[str]:
    """Return what is certainly secret: the URL's user part, and values named like a credential."""
    parts = urlsplit(url)
    found = {
        _SCHEME.sub("", value) for name, value in _pairs(url, named) if _CREDENTIAL.search(name)
    }
    if parts.username or parts.password:
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        found |= {parts.password or parts.username or "", password or user}
        found.add(b64encode(f"{user}:{password}".encode()).decode())
    return found - {""}


def secrets_in(url: str = "", named: Mapping[str, str] | None = None) -> set[str]:
    """Return the credentials, and any other value that is long enough to be one."""
    words = (word for _, value in _pairs(url, named) for word in value.split())
    return credentials(url, named) | {word for word in words if len(word) >= _LONG}


def redact(text: str, secrets: Iterable[str]) -> str:
    """Hide each secret, however it is quoted. A short one is hidden only as a word of its own."""
    forms = {form for s in secrets for form in (s, quote(s, safe=""), json.dumps(s)[1:-1])}
    patterns = (
        re.escape(form) if len(form) >= _LONG else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        for form in sorted(forms, key=len, reverse=True)
    )
    return re.sub("|".join(patterns), "[redacted]", text) if forms else text


def _pairs(url: str, named: Mapping[str, str] | None) -> list[tuple[str, str]]:
    """Return the named values and the query's, which come both as written and decoded."""
    query = [pair.partition("=")[::2] for pair in urlsplit(url).query.split("&")]
    return [*(named or {}).items(), *query, *((k, unquote_plus(v)) for k, v in query)]
