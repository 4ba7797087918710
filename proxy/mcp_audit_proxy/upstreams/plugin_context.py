"""The store as a plugin is given it: for one namespace, and with every change made on someone's behalf."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import orjson

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.group import Change
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.plugin import Context, ModelError, Origin, Question, Reading, Service, Tool, ToolError, Transaction
from mcp_audit_proxy.upstreams.base import Outbound

if TYPE_CHECKING:
    from mcp_audit_proxy.upstreams.model import Model

T = TypeVar("T")

_NO_ORIGIN = Origin(None, None)
_RETRY_WITHIN_SECONDS = 5


def arguments_for(tool: Tool, given: object) -> Any:
    """Models send null for what they leave out, numbers as text, and stray keys. All three are forgiven."""
    if isinstance(given, dict):
        given = {key: value for key, value in given.items() if value is not None}
    try:
        return msgspec.convert(given, tool.arguments, strict=False)
    except msgspec.ValidationError as error:
        raise ToolError("INVALID_ARGUMENTS", str(error).replace("`$.", "`")) from None


async def run_tool(service: Service, context: Context, name: str, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """For an operator, whose reading the plugin itself records. Raises ToolError."""
    [tool] = [one for one in service.tools if one.name == name]
    return await tool.run(context, arguments_for(tool, dict(arguments)))


class Facilities(msgspec.Struct):
    """What only a running proxy has."""

    model: "Model | None" = None
    read_source: Callable[[Identity, str | None, str | None, str, str, float], Awaitable[Reading]] | None = None


class PluginContext(msgspec.Struct):
    log: Log
    plugin: str
    namespace: Namespace
    principal: str
    authority: float = 1.0
    call_id: str | None = None
    operator: bool = False
    facilities: Facilities = msgspec.field(default_factory=Facilities)
    identity: Identity | None = None
    label: str | None = None
    session: str | None = None
    """The label as a leaf has it, where that is all that is known."""

    @property
    def origin(self) -> Origin:
        return Origin(self.call_id, self.namespace.blind(self.label) if self.label else self.session)

    async def fetch(self, sql: str, *params: Any) -> list[Any]:
        return await self.log.database.fetch(sql, *params)

    async def transact(self, change: Callable[[Transaction], Awaitable[T]]) -> T:
        return await self.log.ledger.transact(lambda inner: change(PluginTransaction(self, inner)))

    async def recorded(self, index: int) -> bytes | None:
        for text, sealed in await self.fetch("SELECT leaf, sealed FROM records WHERE idx = ?", index):
            leaf = orjson.loads(text)
            own = leaf["ns"] == self.namespace.id and leaf["kind"].startswith(f"{self.plugin}.")
            if own and (payload := await self.log.open(leaf, sealed)):
                return payload.frame
        return None

    async def ask(self, question: Question, shape: type[T]) -> T:
        if not (model := self.facilities.model):
            raise ModelError("NO_API_KEY", "the operator has configured no model", None)
        try:
            return await model.ask(self.namespace, self.origin, question, shape)
        except ModelError as error:
            # Background work has a queue to try again from. A caller who is waiting gets one more try.
            if not self.identity or error.retry_seconds is None or error.retry_seconds > _RETRY_WITHIN_SECONDS:
                raise
            await asyncio.sleep(error.retry_seconds or 0.5)
            return await model.ask(self.namespace, self.origin, question.after(error), shape)

    async def read_source(self, name: str, key: str, seconds: float) -> Reading:
        if not self.identity or not self.facilities.read_source:
            return Reading(None, None, "only a call through a proxy can read a source")
        return await self.facilities.read_source(self.identity, self.label, self.call_id, name, key, seconds)


class PluginHost:
    def __init__(self, log: Log, plugin: str, facilities: Facilities) -> None:
        self._log = log
        self.plugin = plugin
        self._facilities = facilities

    async def fetch(self, sql: str, *params: Any) -> list[Any]:
        return await self._log.database.fetch(sql, *params)

    async def context(self, namespace_id: str, origin: Origin = _NO_ORIGIN) -> PluginContext:
        namespace = await self._log.namespaces.get(namespace_id)
        own = PluginContext(self._log, self.plugin, namespace, self.plugin, facilities=self._facilities)
        own.call_id, own.session = origin
        return own

    def context_of(self, outbound: Outbound) -> PluginContext:
        who = outbound.identity
        caller = (who.namespace, who.principal, who.terms.authority_percent / 100, outbound.call_id)
        return PluginContext(self._log, self.plugin, *caller, False, self._facilities, who, outbound.label)


class PluginTransaction:
    def __init__(self, context: PluginContext, change: Change) -> None:
        self._context = context
        self._change = change
        self.fetch = change.fetch
        self.execute = change.execute
        self.insert = change.insert

    @property
    def next_index(self) -> int:
        return self._change.first_index + len(self._change.records)

    def record(self, kind: str, fields: Mapping[str, Any], content: bytes = b"") -> None:
        context = self._context
        leaf = members({"call": context.call_id, **fields} if context.call_id else fields)
        who = members({"actor" if context.operator else "principal": context.principal})
        self._change.records.append(Record(context.namespace, f"{context.plugin}.{kind}", leaf, who, content))
