"""Another library's request to a model: what it asks of whom, and the little that we may add."""

import json
import math
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import httpx2

from .. import _json
from ..files import File
from ..messages import Message
from ..models.http.model import finds_too_large, largest_cap
from ..models.http.reader import Json
from ..models.price_list import Source
from ..models.prices import Listing, terms_in
from ..models.protocol import ModelError, ToolSpec
from ..models.quotas.throttle import Throttle
from ..models.tokens import Estimator
from .formats import Format, Path, read_path
from .lenient import repaired

_NAME = re.compile(r"[!-~]{1,200}")
_CREDENTIALS = (b"authorization", b"api-key", b"x-api-key", b"x-goog-api-key")
_COUNTS_TOKENS = re.compile(r"(/count_tokens|/input_tokens|:countTokens|count-tokens:rawPredict)$")
# Base64 is billed as what it encodes, which is far fewer tokens than its length would be.
_BEFORE_A_FILE = (";base64,", '"data":"')
_BEFORE_BASE64 = (*_BEFORE_A_FILE, '"encrypted_content":"', 'ignature":"')
_ENCODED = re.compile(f"({'|'.join(_BEFORE_BASE64)})([A-Za-z0-9+/=_-]{{200,}})")
_USAGE = "stream_options"


class Server:
    """One model at one URL under one key.

    `refused` has the fields that we added and it turned down. An output cap of `needless_cap` or
    more is above what the model can write, so none is sent.
    """

    def __init__(self, origin: str, path: Path, name: str, terms: Mapping[str, str]) -> None:
        url = httpx2.URL(origin)
        vendor, port = path.format.model.vendor, url.port or (443 if url.scheme == "https" else 80)
        self.name, self.host, self.provider = name, url.host, vendor
        if vendor == "google":
            self.provider = "gcp.vertex_ai" if "/publishers/" in path.base else "gcp.gemini"
        self.url = origin + path.base
        self.server = {"server_address": url.host, "server_port": port}
        self.prices = Listing(name, Source(self.provider, self.url, vendor), terms)
        self.throttle = Throttle()
        self.refused: set[str] = set()
        self.needless_cap: float = math.inf


class Sent(NamedTuple):
    """A request as it goes out, with the names of the fields that we have `added` to it."""

    request: httpx2.Request
    cap: int | None
    added: tuple[str, ...] = ()

    @property
    def adds_usage(self) -> bool:
        return _USAGE in self.added


class Question:
    """A request to a model. Its `body` is empty if it isn't JSON that we can read.

    The body is `exact` unless it had to be repaired, and then it is only for reading.
    """

    def __init__(self, request: httpx2.Request, path: Path, body: Json, exact: bool = True) -> None:
        self.request, self.body, self._exact = request, body, exact
        self.format: Format = path.format
        self._cap_overflows = False
        self.in_background = self.format.in_background(body)
        name = path.name or body.get("model")
        name = name if isinstance(name, str) and _NAME.fullmatch(name) else "unknown"
        keys = [value for key, value in request.headers.raw if key.lower() in _CREDENTIALS]
        self._is_signed = any(key.startswith(b"AWS4-") for key in keys)
        terms = tuple(terms_in(body).items())
        origin = f"{request.url.scheme}://{request.url.netloc.decode()}"
        self.server = _server(origin, path, name, terms, hash(tuple(keys)))

    @staticmethod
    def of(request: httpx2.Request, path: Path) -> "Question | None":
        """Return None if the body shows that it is some other API, with a path like a model's."""
        try:
            body, exact = _json.loads(request.content), True
        except ValueError:
            try:
                body, exact = repaired(request.content), False
            except ValueError:
                is_json = "json" in request.headers.get("content-type", "")
                return Question(request, path, {}) if is_json else None
        fits = isinstance(body, dict) and not body.keys().isdisjoint(path.format.marks)
        return Question(request, path, body, exact) if fits else None

    @property
    def patience_s(self) -> float | None:
        """How long its caller will wait for it to be sent."""
        seconds: float | None = self.request.extensions.get("timeout", {}).get("pool")
        return seconds

    def prompt(self) -> Message:
        """Return the request as one message, whose text is for estimating tokens.

        Its `provider_data` has the path and the body, by which a cache finds the request.
        """
        if self.body:
            text = _json.dumps(self.format.prompt(self.body)).decode()[1:-1]
        else:
            text = self.request.content.decode("latin-1")
        identity = self.request.url.path, self.body or text
        files: list[File] = []
        if any(hint in text for hint in _BEFORE_BASE64):
            files = [file for found in _ENCODED.finditer(text) if (file := _file(found))]
            text = _ENCODED.sub("", text)
        return Message("user", text, (), None, identity, files or ())

    def within(self, cap: int | None, *, with_usage: bool) -> Sent:
        """Return the request itself, unless a limit needs a lower output cap, or its usage."""
        format, server, body = self.format, self.server, self.body
        own, added = format.cap(body), []
        if not body or self._is_signed:
            return Sent(self.request, own)
        cap = cap and max(1, cap // format.choices(body))
        unstated = format.unstated_cap(server.host) or server.needless_cap
        if cap and cap < (own or unstated) and not self._cap_overflows:
            names = list(format.cap_names(body, server.host))
            name = next((each for each in names if each not in server.refused), names[0])
            body, own = format.with_cap(body, name, cap), cap
            added += [] if format.cap(self.body) else [name]
        if with_usage and format.hides_usage(body) and _USAGE not in server.refused:
            body = {**body, _USAGE: {**(body.get(_USAGE) or {}), "include_usage": True}}
            added.append(_USAGE)
        return Sent(self.request if body is self.body else self._with(body), own, tuple(added))

    def can_do_without(self, sent: Sent, error: ModelError) -> bool:
        """If the server objects to something that we added, remember that, and return True."""
        server, complaint = self.server, error.message.lower()
        if sent.cap and set(sent.added) - {_USAGE} and finds_too_large(error, sent.cap):
            # The model can't write that much, so it stays within the limit with no cap at all.
            if error.kind == "context_overflow":  # A shorter prompt may still need the cap.
                self._cap_overflows = True
            else:
                server.needless_cap = min(sent.cap, largest_cap(error) or sent.cap)
            return True
        if error.kind != "invalid_request" or error.usage is not None:
            return False
        has_other_name = len(self.format.model.cap_settings) > 1 and "support" in complaint
        for name in sent.added:
            optional = name == _USAGE or has_other_name
            if optional and name in complaint and name not in server.refused:
                server.refused.add(name)
                return True
        return False

    def _with(self, body: Json) -> httpx2.Request:
        given, headers = self.request, self.request.headers.copy()
        for name in ("content-length", "transfer-encoding"):
            headers.pop(name, None)
        if self._exact:
            content = _json.dumps(body)
        else:
            changes = {name: new for name, new in body.items() if new is not self.body.get(name)}
            content = json.dumps(json.loads(given.content) | changes).encode()
        return httpx2.Request(
            given.method, given.url, headers=headers, content=content, extensions=given.extensions
        )


class LateEstimator(Estimator):
    """Reads the prompt only if an estimate is asked for: rarely, unless spending is limited."""

    def __init__(self, question: Question) -> None:
        super().__init__()
        self._question = question

    def raw(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> int:
        return super().raw([self._question.prompt()], tools)


def model_path(request: httpx2.Request) -> Path | None:
    return read_path(request.url.path) if request.method == "POST" else None


def may_cost(request: httpx2.Request) -> bool:
    """Say whether a provider may bill for a request that is no call to a model that we can read."""
    return request.method == "POST" and not _COUNTS_TOKENS.search(request.url.path)


@lru_cache(maxsize=256)
def _server(
    origin: str, path: Path, name: str, terms: tuple[tuple[str, str], ...], key: int
) -> Server:
    """`key` is there only to be part of the cache's key: each API key has its own quota."""
    return Server(origin, path, name, dict(terms))


def _file(found: re.Match[str]) -> File | None:
    """Return the image or the PDF that this base64 is, if it is one."""
    if found[1] in _BEFORE_A_FILE:
        with suppress(ValueError):
            file = File(b64decode(found[2] + "==", altchars=b"-_"))
            return None if file.is_text else file
    return None
