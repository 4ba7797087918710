"""All that a plugin sees of the proxy.

A plugin is a built-in upstream, found through the `mcp_audit_proxy.plugins` entry point. Its
calls take the same recorded path as any other, and it can change its tables only together
with a record, so that `verify` can check the one against the other.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from mcp_audit_proxy.errors import Tampered

__all__ = [
    "Checker",
    "Context",
    "Migrations",
    "Namespace",
    "Plugin",
    "Reader",
    "Tampered",
    "Tool",
    "ToolError",
    "Transaction",
]

T = TypeVar("T")

Migrations: TypeAlias = Sequence[Sequence[str]]
"""For each version of a part's tables, the statements that lead to it, in the SQL of `store.database`."""


class Reader(Protocol):
    async def fetch(self, sql: str, *params: Any) -> list[Any]:
        """Return a query's rows as tuples."""


class Namespace(Protocol):
    """A tenant, and the use of its key."""

    id: str
    name: str

    def seal(self, plain: bytes, purpose: bytes = b"") -> bytes: ...

    def unseal(self, sealed: bytes, purpose: bytes = b"") -> bytes:
        """Raises Tampered unless `sealed` came from `seal` with the same purpose."""

    def mac(self, data: bytes) -> bytes:
        """Sixteen bytes by which `data` can be looked up, and which say nothing without the key."""


class Transaction(Reader, Protocol):
    """Reads see every earlier change. Writes are made when the function that was given this returns."""

    def execute(self, sql: str, *params: Any) -> None: ...

    def insert(self, table: str, rows: Sequence[Sequence[Any]]) -> None: ...

    def record(self, kind: str, fields: Mapping[str, Any], content: bytes = b"") -> None:
        """Add a record of the kind `PLUGIN.KIND`. `fields` are permanent: no text that a caller chose."""


class Context(Reader, Protocol):
    """One call of a tool."""

    @property
    def namespace(self) -> Namespace: ...

    @property
    def principal(self) -> str: ...

    async def transact(self, change: Callable[[Transaction], Awaitable[T]]) -> T:
        """Run `change` under the write lock, and return its value once its writes and records are durable.

        Every call in the proxy waits meanwhile, so do slow work beforehand.
        """


class ToolError(Exception):
    """A failure that the model can mend. It is returned as a result with `isError`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: type[Any]
    """A msgspec Struct, which gives the input schema and checks the arguments."""
    run: Callable[[Context, Any], Awaitable[Mapping[str, Any]]]
    read_only: bool = False
    destructive: bool = False


class Checker(Protocol):
    """Compares a plugin's tables with its records, for one run of `verify`."""

    def see(self, leaf: Mapping[str, Any]) -> None:
        """Take the plugin's next record, which is known to be authentic."""

    async def finish(self, reader: Reader) -> None:
        """Raise Tampered if the tables are not what the records say."""


class Plugin(Protocol):
    name: str
    """The upstream's name, and the scope that a token needs to use it."""
    migrations: Migrations
    tools: Sequence[Tool]

    def checker(self) -> Checker: ...
