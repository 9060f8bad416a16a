"""An MCP server's tools, for `Agent(tools=[...])`."""

import os
import re
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self
from urllib.parse import urlsplit

from .. import _json
from .._checks import check_number, needs_extra
from .._runtime.threads import in_thread
from .._secrets import credentials, redact, secrets_in
from .._text import one_line
from ..guard.limits import digest
from ..tools.tool import Tool, ToolError

with needs_extra("mcp"):
    from mcp import Client, MCPError, StdioServerParameters, stdio_client, types

    from .http import over_http
    from .link import Link

_MAX_PAGES = 100
_TOKEN_LENGTH = 16


class MCPTools:
    """The tools of the server at a URL, or of the one that a command starts.

    It connects on first use, and again if the server has gone. All runs, threads and copies in a
    process share the connection. `only` and `needs_approval` take the server's own tool names.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        prefix: str = "",
        only: Collection[str] | None = None,
        needs_approval: bool | Collection[str] = False,
        timeout_s: float | None = None,
        startup_timeout_s: float = 30.0,
    ) -> None:
        if isinstance(only, str) or isinstance(needs_approval, str):
            raise TypeError("only and needs_approval take a list of names, not one string")
        check_number("startup_timeout_s", startup_timeout_s)
        if timeout_s is not None:
            check_number("timeout_s", timeout_s)
        if isinstance(server, str) and re.match(r"\s*\w+://", server):
            if env or cwd:
                raise ValueError("env and cwd are for a command; a URL takes headers")
            url, headers = server.strip(), _checked_headers(headers or {})
            self._name, self._transport = _host(url), partial(over_http, url, headers)
            self._credentials = credentials(url, headers)
            steps = {step for step in urlsplit(url).path.split("/") if len(step) >= _TOKEN_LENGTH}
            self._secrets = secrets_in(url, headers) | steps
        else:
            if headers:
                raise ValueError("headers are for a URL; a command takes env")
            command = _command(server, env, cwd)
            self._name = os.path.basename(command.command)
            self._transport = partial(_over_stdio, command)
            self._secrets = self._credentials = credentials("", env)
        self._prefix = prefix
        self._only = None if only is None else frozenset(only)
        self._approve_all = needs_approval is True
        self._approve = frozenset(() if isinstance(needs_approval, bool) else needs_approval)
        self._timeout_s = timeout_s
        self._startup_timeout_s = startup_timeout_s
        self._link = Link.create()

    async def list_tools(self) -> list[Tool]:
        """Ask the server what it offers now. Each run starts with this."""
        try:
            offered = await self._link.probe(self._transport, _list_all, self._startup_timeout_s)
        except TimeoutError:
            raise self._failure(f"didn't answer in {self._startup_timeout_s:g} s") from None
        except Exception as error:
            raise self._failure(f"can't be reached ({self._cause(error)})") from None
        if missing := (self._approve | (self._only or set())) - {each.name for each in offered}:
            raise LookupError(f"the MCP server {self._name} has no tool {min(missing)!r}")
        return [
            self._tool(each) for each in offered if self._only is None or each.name in self._only
        ]

    @property
    def literal_secret(self) -> str | None:
        """Describe a credential that a pickle of this would hold, and how to avoid that."""
        advice = "Make the agent in a factory, which fetches it on the worker"
        return f"a token for the MCP server {self._name}. {advice}" if self._credentials else None

    def close(self) -> None:
        """Disconnect, and stop the server if we started it. The process's exit does so too."""
        self._link.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.close)

    def __repr__(self) -> str:
        return f"MCPTools({self._name!r})"

    def _tool(self, offered: types.Tool) -> Tool:
        # MCP allows names that model providers refuse.
        name = re.sub(r"[^A-Za-z0-9_-]", "_", self._prefix + offered.name)
        return Tool(
            partial(self._call, offered.name),
            name=name if len(name) <= 64 else f"{name[:55]}_{digest(name)[:8]}",
            description=offered.description or "",
            parameters={"properties": {}, **offered.input_schema},
            timeout_s=self._timeout_s,
            needs_approval=self._approve_all or offered.name in self._approve,
        )

    async def _call(self, name: str, /, **arguments: Any) -> str:
        try:
            result = await self._link.ask(
                self._transport, lambda client: client.call_tool(name, arguments)
            )
        except Exception as error:
            if isinstance(error, MCPError) and error.code != types.CONNECTION_CLOSED:
                raise ToolError(redact(error.message, self._secrets)) from None
            raise self._failure(f"failed during a call ({self._cause(error)})") from None
        text = "\n".join(map(_text_of, result.content))
        if not text and result.structured_content is not None:
            text = _json.dumps(result.structured_content).decode()
        if result.is_error:
            raise ToolError(redact(text, self._secrets))
        return text

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        said = redact(f"{type(error).__name__}: {error}", self._secrets)
        return one_line(re.sub(r"https?://\S+", "…", said))  # Any URL may be a password.

    def _failure(self, what: str) -> ConnectionError:
        return ConnectionError(f"the MCP server {self._name} {what}")


async def _list_all(client: Client) -> list[types.Tool]:
    tools, cursor = [], None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools runs past {_MAX_PAGES} pages")


def _text_of(block: types.ContentBlock) -> str:
    content = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(content, types.TextContent | types.TextResourceContents):
        return content.text
    return f"[{block.type}: {getattr(content, 'uri', None) or content.mime_type}]"


def _host(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("an MCP server's URL is http:// or https://, and has a host")
    return parts.netloc.rpartition("@")[2]


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Checked here, because the HTTP client's complaint would quote the value."""
    for name, value in headers.items():
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise ValueError(f"the header {name!r} must be one line of ASCII text")
    return {name: value.strip() for name, value in headers.items()}


def _command(server: Any, env: Mapping[str, str] | None, cwd: Any) -> StdioServerParameters:
    words = shlex.split(server) if isinstance(server, str) else list(map(os.fspath, server))
    if not words:
        raise ValueError("an MCP server is a URL or a command, and can't be empty")
    for name, value in (env or {}).items():
        if not isinstance(value, str):
            raise TypeError(f"env[{name!r}] must be a string, not {type(value).__name__}")
    program, *arguments = map(os.path.expanduser, words)
    folder = cwd and os.path.expanduser(cwd)
    return StdioServerParameters(command=program, args=arguments, env=dict(env or {}), cwd=folder)


def _over_stdio(command: StdioServerParameters) -> Any:
    # A notebook's `sys.stderr` is no file that a child process could write to.
    return stdio_client(command, sys.__stderr__ or sys.stderr)
