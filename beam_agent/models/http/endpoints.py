"""Where a model's requests go, and with which credentials."""

import os
from collections.abc import Mapping
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from yarl import URL

from ..._secrets import credentials, secrets_in
from .transport import Endpoint


def parse_url(text: str, setting: str) -> URL:
    try:
        url = URL(text.strip())
        valid = url.scheme in ("http", "https") and url.host
    except (ValueError, AttributeError):
        valid = False
    if not valid:
        raise ValueError(f"{setting} must be a URL that starts with http:// or https://")
    return url


def proxy_settings(scheme: str) -> tuple[str, str]:
    """Return the environment's proxy for a scheme, and the hosts that bypass it."""
    proxy = _variable(f"{scheme}_proxy") or _variable("all_proxy")
    return proxy, proxy and _variable("no_proxy")


def build(base: URL, path: str, headers: Mapping[str, str], proxies: tuple[str, str]) -> Endpoint:
    """Return the endpoint under `base`, which keeps its query and may already end in `path`."""
    url = base.with_path(base.path.rstrip("/").removesuffix(path) + path).with_query(base.query)
    proxy, exempt = proxies
    if proxy and proxy_bypass_environment(f"{url.host}:{url.port}", {"no": exempt}):
        proxy = ""
    if proxy:
        proxy = str(parse_url(proxy if "://" in proxy else f"http://{proxy}", "the proxy"))
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            raise ValueError(f"the {name} header (or the API key in it) isn't printable ASCII")
    secrets = secrets_in(str(url), headers) | credentials(proxy)
    return Endpoint(url, headers, proxy or None, secrets)


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper(), "")).strip()
