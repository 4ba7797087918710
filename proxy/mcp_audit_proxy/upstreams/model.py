"""Asks a model, through Anthropic's API. The prompt is on record before it leaves, and the answer before it is used.

With the prompt's record, the most that it could cost is set aside, so that no number of replicas can pass a budget.
"""

import asyncio
import importlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import orjson

from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.group import Change
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import Record, erased_by, members
from mcp_audit_proxy.plugin import ModelError, Origin, Question
from mcp_audit_proxy.settings import ModelSettings

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

T = TypeVar("T")

NANO = 1_000_000_000
_DAY_SECONDS = 86_400
# A token is a byte or more. The API adds some of its own, to ask for the schema.
_ADDED_TOKENS = 1000
_SPENT = """
    SELECT CAST(COALESCE(sum(cost + held), 0) AS BIGINT),
           CAST(COALESCE(sum(CASE WHEN at > ? THEN held END), 0) AS BIGINT)
    FROM model_calls WHERE at >= ?
"""
_SETTLE = "UPDATE model_calls SET tokens_in = ?, tokens_out = ?, cost = ?, held = ? WHERE idx = ?"


@dataclass
class _Reply:
    status: str
    raw: bytes = b""
    text: str = ""
    tokens_in: int = 0
    tokens_out: int = 0
    may_be_billed: bool = False
    retry_seconds: float | None = None


class Model:
    def __init__(self, log: Log, settings: ModelSettings) -> None:
        self._log = log
        self._settings = settings
        self._client: AsyncAnthropic | None = None

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    async def ask(self, namespace: Namespace, origin: Origin, question: Question, shape: type[T]) -> T:
        """Raises ModelError."""
        anthropic = await asyncio.to_thread(importlib.import_module, "anthropic")
        _, components = msgspec.json.schema_components([shape], ref_template="#/$defs/{name}")
        schema = anthropic.transform_schema(components.pop(shape.__name__) | {"$defs": components})
        request = {
            "model": self._settings.name,
            "max_tokens": question.max_tokens,
            "system": question.instructions,
            "messages": [{"role": "user", "content": orjson.dumps(question.data).decode()}],
            "output_config": {"format": {"type": "json_schema", "schema": schema}},
        }
        frame, session = orjson.dumps(request), question.session
        held = self._cost(len(frame) + _ADDED_TOKENS, question.max_tokens)
        fields = {"call": origin.call, "session": namespace.blind(session) if session else origin.session}
        fields |= {"model": self._settings.name, "purpose": question.purpose}
        record = partial(_record, namespace, fields, members({"session": session} if session else {}))
        idx = await self._log.ledger.transact(partial(self._reserve, namespace, record, fields, frame, held, question))
        reply = await self._send(request)
        await self._log.ledger.transact(partial(self._settle, idx, record, held, reply))
        return _read(reply, shape)

    def _cost(self, tokens_in: int, tokens_out: int) -> int:
        price = self._settings.price
        assert price
        times = price.long_prompt_times if tokens_in > price.long_prompt_tokens else 1
        return math.ceil(round((tokens_in * price.input + tokens_out * price.output) * times * NANO / 1e6, 3))

    async def _reserve(
        self,
        namespace: Namespace,
        record: Callable[..., Record],
        fields: dict[str, Any],
        frame: bytes,
        held: int,
        question: Question,
        change: Change,
    ) -> int:
        if question.still_wanted and not await question.still_wanted(change):
            raise ModelError("MEMORY_NOT_FOUND", "what the model was to read has been deleted meanwhile", None)
        await self._require_budget(change, held, namespace)
        await self._require_budget(change, held, None)
        at = int(time.time() * 1e6)
        change.insert("model_calls", [(change.first_index, namespace.id, fields["session"], at, 0, 0, 0, held)])
        change.records.append(record("prompt", {"at": at, "held": held}, frame))
        return change.first_index

    async def _require_budget(self, change: Change, held: int, namespace: Namespace | None) -> None:
        """One namespace's, or that of all together."""
        settings, now = self._settings, time.time()
        budget = (settings.daily_budget_usd if namespace else settings.total_budget_usd) * NANO
        recently, midnight = now - settings.timeout_seconds, now - now % _DAY_SECONDS
        query, own = (f"{_SPENT} AND ns = ?", [namespace.id]) if namespace else (_SPENT, [])
        [(spent, in_flight)] = await change.fetch(query, int(recently * 1e6), int(midnight * 1e6), *own)
        if spent + held > budget:
            # Calls in flight will most likely cost far less than is set aside for them.
            wait = None if held > budget else 2 if spent - in_flight + held <= budget else midnight + _DAY_SECONDS - now
            whose = "the namespace's" if namespace else "the total"
            raise ModelError("BUDGET_EXCEEDED", f"this would pass {whose} daily budget for the model", wait)

    async def _settle(self, idx: int, record: Callable[..., Record], held: int, reply: _Reply, change: Change) -> None:
        used = {"tokens_in": reply.tokens_in, "tokens_out": reply.tokens_out}
        used |= {"cost": self._cost(reply.tokens_in, reply.tokens_out), "held": held * reply.may_be_billed}
        change.execute(_SETTLE, *used.values(), idx)
        change.records.append(made := record("completion", {"prompt": idx, "status": reply.status, **used}, reply.raw))
        # What it cost is kept, also of a prompt or a namespace that was erased meanwhile.
        change.erases = True
        [(start,)] = await change.fetch("SELECT substr(sealed, 1, 10) FROM records WHERE idx = ?", idx)
        if (erasure := erased_by(start)) is not None:
            made.strip(erasure)
            reply.status = "erased"

    async def _send(self, request: dict[str, Any]) -> _Reply:
        import anthropic
        import httpx2

        settings = self._settings
        # The SDK would retry unseen, and each try must have its record.
        self._client = self._client or anthropic.AsyncAnthropic(
            api_key=settings.api_key, base_url=settings.base_url, timeout=settings.timeout_seconds, max_retries=0
        )
        try:
            async with asyncio.timeout(settings.timeout_seconds):
                response = await self._client.messages.with_raw_response.create(**request)
                raw = await response.http_response.aread()
            message = msgspec.json.decode(raw, type=_Message)
        except anthropic.APIStatusError as error:
            passing = error.status_code in (408, 409, 429) or error.status_code >= 500
            after = error.response.headers.get("retry-after", "")
            wait = min(int(after), 3600) if after.isdecimal() else 0
            return _Reply(f"http_{error.status_code}", error.response.content, retry_seconds=wait if passing else None)
        except (anthropic.APIError, httpx2.HTTPError, TimeoutError, msgspec.DecodeError) as error:
            unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
            return _Reply("unreachable" if unsent else "no_answer", may_be_billed=not unsent, retry_seconds=0)
        text, usage = "".join(block.text for block in message.content if block.type == "text"), message.usage
        status = {"end_turn": "ok", "refusal": "refusal"}.get(message.stop_reason or "", "cut_off")
        return _Reply(status, raw, text, usage.input_tokens, usage.output_tokens)


class _Block(msgspec.Struct):
    type: str
    text: str = ""


class _Usage(msgspec.Struct):
    input_tokens: int
    output_tokens: int


class _Message(msgspec.Struct):
    content: list[_Block]
    usage: _Usage
    stop_reason: str | None = None


def _record(
    namespace: Namespace, common: dict[str, Any], context: bytes, kind: str, own: dict[str, Any], frame: bytes
) -> Record:
    fields = {name: value for name, value in (common | own).items() if value is not None}
    return Record(namespace, kind, members(fields), context, frame)


def _read(reply: _Reply, shape: type[T]) -> T:
    if reply.status == "erased":
        raise ModelError("ERASED", "what the model read has been erased meanwhile", None)
    if reply.status == "refusal":
        raise ModelError("MODEL_REFUSED", "the model declined", None)
    if reply.status not in ("ok", "cut_off"):
        raise ModelError("MODEL_UNAVAILABLE", f"the model gave no answer ({reply.status})", reply.retry_seconds)
    try:
        if reply.status == "ok":
            return msgspec.json.decode(reply.text, type=shape)
    except msgspec.DecodeError:
        pass
    raise ModelError("PARSE_ERROR", "the model's answer was cut off, or is not what was asked for", 0)
