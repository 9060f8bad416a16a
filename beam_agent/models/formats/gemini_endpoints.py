"""Where Gemini is served: by the Gemini API for a key, or by Vertex AI for a project."""

import os
import re
from collections.abc import Awaitable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

from ..._secrets import secrets_in, tidy
from ..http import endpoints, transport
from ..http.google_credentials import Token, default_credentials
from ..http.model import Bound
from ..http.reader import Reader
from ..protocol import ModelError, Reply

_VERSION = re.compile(r"/v\d+((alpha|beta)\d*)?(/|$)")
_BEYOND_THE_BASE = re.compile(r"(/v\d\w*|/locations/[^/]+)/(openai|models|publishers)(/.*)?$")
_MULTI_REGIONS = ("us", "eu")
_FORMS = {"project": r"[a-z0-9][a-z0-9.:-]*", "location": r"[a-z]+(-[a-z0-9]+)*"}


def from_environment(*names: str) -> str:
    return next(filter(None, (tidy(os.environ.get(name, "")) for name in names)), "")


def check_id(kind: str, given: object, setting: str) -> str:
    """A location becomes part of a host's name, to which an access token is sent."""
    if not isinstance(given, str) or not re.fullmatch(_FORMS[kind], id := tidy(given).lower()):
        example = "my-project" if kind == "project" else "global or europe-west4"
        raise ValueError(f"{setting} must be the id of a {kind}, such as {example}")
    return id


def vertex_host(location: str) -> str:
    if location in _MULTI_REGIONS:
        return f"aiplatform.{location}.rep.googleapis.com"
    return f"{'' if location == 'global' else f'{location}-'}aiplatform.googleapis.com"


@lru_cache(64)
def is_googles(url: str) -> bool:
    base = endpoints.parse_url(url, "base_url")
    return base.scheme == "https" and (base.host or "").endswith(".googleapis.com")


class Base(NamedTuple):
    """`key` is one that was in the URL's query, as in Google's older examples."""

    url: str
    key: str


@lru_cache(64)
def versioned(url: str, setting: str, version: str, parent: str = "") -> Base:
    """Return the URL up to the API's version and the `parent`, however much of that was given."""
    base = endpoints.parse_url(url, setting)
    path = _BEYOND_THE_BASE.sub(r"\1", base.raw_path).rstrip("/")
    if not _VERSION.search(path):
        path += f"/{version}"
    if "/projects/" not in path:
        path += parent
    query = [(name, value) for name, value in base.query.items() if name not in ("key", "alt")]
    return Base(str(endpoints.with_path(base, path).with_query(query)), base.query.get("key", ""))


def model_path(name: str, *, vertex: bool) -> str:
    """A name with a slash in it is a resource's, such as a tuned model's."""
    collection = "" if "/" in name else "publishers/google/models/" if vertex else "models/"
    return f"/{collection}{quote(name, safe='/@')}"


class KeyBound(Bound):
    """Gemini is asked to stream by the URL, and not in the body."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._methods = _methods(self.endpoint, self.endpoint.url.raw_path)

    def post(self, body: Sequence[bytes], reader: Reader, silence_s: float) -> Awaitable[Reply]:
        endpoint = self._methods[reader.streamed]
        return transport.post(endpoint, body, reader, silence_s, self.throttle)


class CredentialsBound(Bound):
    """The URL may have `-` for its project, which stands for that of the credentials."""

    _signed: tuple[Token, dict[bool, endpoints.Endpoint]] | None = None

    async def ready(self) -> None:
        await super().ready()
        try:
            await self._path()
        except ModelError as error:
            raise LookupError(error.message) from None

    async def post(self, body: Sequence[bytes], reader: Reader, silence_s: float) -> Reply:
        refused = None
        while True:
            token = await default_credentials().token(refused)
            endpoint = (await self._signed_with(token))[reader.streamed]
            try:
                return await transport.post(endpoint, body, reader, silence_s, self.throttle)
            except ModelError as error:
                if refused or error.status != 401:
                    raise
                refused = token

    async def _signed_with(self, token: Token) -> dict[bool, endpoints.Endpoint]:
        signed, endpoint = self._signed, self.endpoint
        if signed is None or signed[0] is not token:
            given = {name.lower() for name in endpoint.headers}
            ours = {name: value for name, value in token.headers.items() if name not in given}
            secrets = secrets_in("", {"authorization": ours["authorization"]})
            endpoint = endpoint._replace(
                headers={**ours, **endpoint.headers}, secrets=endpoint.secrets | secrets
            )
            signed = self._signed = token, _methods(endpoint, await self._path())
        return signed[1]

    async def _path(self) -> str:
        path, project = self.endpoint.url.raw_path, await default_credentials().project()
        if "/projects/-/" in path and not project:
            said = "Vertex AI needs a project: set GOOGLE_CLOUD_PROJECT, or give the model one"
            raise ModelError("authentication", said)
        return path.replace("/projects/-/", f"/projects/{quote(project or '', safe=':')}/")


def _methods(endpoint: endpoints.Endpoint, path: str) -> dict[bool, endpoints.Endpoint]:
    """Return the model's two endpoints, by whether they stream."""
    whole = endpoints.with_path(endpoint.url, f"{path}:generateContent")
    stream = endpoints.with_path(endpoint.url, f"{path}:streamGenerateContent")
    return {
        False: endpoint._replace(url=whole),
        True: endpoint._replace(url=stream.update_query(alt="sse")),
    }
