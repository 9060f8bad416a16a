"""URLs, keys and headers as people type them, and as env files leave them.

No error here quotes a value, since any of them may hold a credential.
"""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from ._network import is_loopback
from ._secrets import basic_token, names_credential, tidy

_BEARER = re.compile(r"^bearer(\s+|$)", re.IGNORECASE)
_COMMENT = re.compile(r"\s+#.*")


def tidy_key(text: str) -> str:
    """Return the key alone, without an env file's comment or a header's `Bearer`."""
    return tidy(_BEARER.sub("", tidy(_COMMENT.sub("", text))))


def tidy_url(text: str, setting: str) -> str:
    """Return an HTTP URL. A missing scheme is filled in only where there is no doubt of it."""
    try:
        url = tidy(_COMMENT.sub("", text))
        parts = urlsplit(url if re.match(r"\w+://", url) else f"//{url}")
        host, port = parts.hostname or "", parts.port
        scheme = parts.scheme or _usual_scheme(host, port)
        # An `@` after the `#` is the end of a password, whose start was taken for a host.
        if scheme in ("http", "https") and host and "@" not in parts.fragment:
            return url if parts.scheme else f"{scheme}://{url}"
    except (ValueError, TypeError):
        pass
    raise ValueError(
        f"{setting} must be a URL that starts with http:// or https:// and has a host, "
        "with any password percent-encoded"
    )


def tidy_headers(headers: Mapping[str, str], url: str) -> dict[str, str]:
    """Return the headers to send to `url`, with its user and password as one of them."""
    tidied = {name: _header_value(name, value) for name, value in headers.items()}
    if token := basic_token(url):
        if "authorization" in map(str.lower, tidied):
            raise ValueError(
                "the URL's user and password need the Authorization header, and so does the "
                "API key or header beside them: give only one"
            )
        tidied["Authorization"] = f"Basic {token}"
    return tidied


def _header_value(name: str, value: object) -> str:
    if isinstance(value, str):
        text = tidy(value) if names_credential(name) else value.strip()
        if name.lower() == "authorization" and (bearer := _BEARER.match(text)):
            text = f"{bearer[0]}{tidy_key(text[bearer.end() :])}"
        if text.isascii() and text.isprintable():
            return text
    raise ValueError(f"the {name} header (or the API key in it) isn't one line of printable ASCII")


def _usual_scheme(host: str, port: int | None) -> str | None:
    if port == 443:
        return "https"
    if is_loopback(host):
        return "http"
    return "https" if port is None and re.fullmatch(r"([\w-]+\.)+[a-z]{2,}", host) else None
