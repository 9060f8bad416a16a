"""Where alerts go. Each of these runs in its worker's thread, so it may block."""

import html
import json
import urllib.request
from collections.abc import Callable
from dataclasses import asdict
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

import structlog

from ..toolkit import Undeliverable, check_label, check_number
from ._rules import Alert

Sink = Callable[[Alert], object]
"""A function of an alert, sync or async. If it raises, it gets the alert again."""


def log(logger: Any = None) -> Sink:
    """Return a sink that writes one structlog record for each alert."""
    logger = structlog.get_logger("beam_agent") if logger is None else logger

    def write(alert: Alert) -> None:
        level = logger.info if alert.status == "resolved" else logger.warning
        level("beam_agent.alert", **asdict(alert))

    return write


def webhook(url: str, *, timeout_s: float = 10) -> Sink:
    """Return a sink that posts JSON: `text` for Slack, and the alert's fields under `alert`."""
    # A webhook's URL is its password, so no message here repeats it.
    parts = urlsplit(url := check_label("url", url).strip())
    plain = url.isascii() and url.isprintable() and " " not in url and "@" not in parts.netloc
    if parts.scheme not in ("http", "https") or not parts.hostname or not plain:
        raise ValueError("a webhook takes an http or https URL, without spaces or a user name")
    check_number("timeout_s", timeout_s, 0.001)
    opener = urllib.request.build_opener(_NoRedirects)

    def post(alert: Alert) -> None:
        # Slack reads <...> as a mention or a link even with its other markup turned off.
        text = html.escape(str(alert), quote=False)
        body = {"text": text, "mrkdwn": False, "unfurl_links": False, "alert": asdict(alert)}
        request = urllib.request.Request(
            url, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            opener.open(request, timeout=timeout_s).close()
        except HTTPError as error:
            error.close()
            transient = error.code in (408, 429) or error.code >= 500
            failure = ConnectionError if transient else Undeliverable
            raise failure(f"the webhook answered {error.code}") from None

    return post


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET, lose the alert, and report success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None
