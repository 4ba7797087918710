"""Reads records in order and in flat memory, however large their payloads."""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import orjson

from mcp_audit_proxy.errors import Tampered
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import Payload
from mcp_audit_proxy.ledger.vouching import is_authentic
from mcp_audit_proxy.plugin import Reader
from mcp_audit_proxy.store import index

T = TypeVar("T")

LOWEST_INDEX = -(1 << 63)
_PAGE = 1000
_INLINE_BYTES = 4 << 10
_PAGE_BYTES = 4 << 20

SMALL_SEALED = f"CASE WHEN length(sealed) <= {_INLINE_BYTES} THEN sealed END, length(sealed)"
"""Select this last, and `with_payloads` fetches the large ones a few at a time."""


async def pages(reader: Reader, query: str, start: int, *params: Any) -> AsyncIterator[list[Any]]:
    """Page through a query. Its first column is an index, and its first parameter the lowest one wanted."""
    while rows := await reader.fetch(f"{query} ORDER BY 1 LIMIT {_PAGE}", start, *params):
        yield rows
        start = rows[-1][0] + 1


async def with_payloads(reader: Reader, rows: Sequence[Any]) -> AsyncIterator[list[Any]]:
    """Yield the rows in parts, each with its sealed payload in the place that `SMALL_SEALED` left."""
    start, size, large = 0, 0, []
    for end, row in enumerate(rows, 1):
        if row[-2] is None and row[-1] is not None:
            large.append(row[0])
            size += row[-1]
        if size > _PAGE_BYTES or end == len(rows):
            part = list(rows[start:end])
            if large:
                found = dict(await reader.fetch("SELECT idx, sealed FROM records WHERE idx {one_of}", large))
                # It may have been erased since its length was read.
                part = [(*one[:-2], found[one[0]], len(found[one[0]])) if one[0] in found else one for one in part]
            yield part
            start, size, large = end, 0, []


def read_leaf(idx: int, text: object) -> dict[str, Any]:
    try:
        leaf: dict[str, Any] = orjson.loads(text)  # type: ignore[arg-type]
        if leaf["index"] == idx and isinstance(leaf["time"], int) and isinstance(leaf["ns"], str):
            return leaf
    except (ValueError, KeyError, TypeError):
        pass
    raise Tampered("it is not a valid leaf", idx, "run `mcp-audit-proxy verify`")


async def record_at(log: Log, idx: int | None) -> tuple[dict[str, Any], Payload | None]:
    """A record's leaf, and its payload unless that was erased. Of a record that does not exist, neither."""
    for text, sealed in await log.database.fetch("SELECT leaf, sealed FROM records WHERE idx = ?", idx):
        return (leaf := read_leaf(idx or 0, text)), await log.open(leaf, sealed)
    return {}, None


def in_parts(items: Iterable[T], size: int = 500) -> Iterator[list[T]]:
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))


async def newest_leaf(log: Log, kind: str, field: str, value: str) -> dict[str, Any] | None:
    """The last of the system's records of a kind that has this value in a field."""
    await index.catch_up(log.database)
    query = f"""SELECT idx, leaf, mac FROM entries e JOIN records USING (idx)
                WHERE e.call IS NULL AND e.kind = ? AND e.ns = '' AND {{leaf}} ->> '{field}' = ?
                ORDER BY e.kind DESC, e.ns DESC, e.idx DESC LIMIT 1"""
    for idx, text, mac in await log.database.fetch(query, kind, value):
        # Work is skipped on its word, so a planted one must not count.
        if not is_authentic(log.namespaces.system, text, mac):
            raise Tampered("it is not the record that was written", idx, "run `mcp-audit-proxy verify`")
        return read_leaf(idx, text)
    return None


async def records_of_kind(log: Log, kind: str) -> AsyncIterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The leaf and the context of each record of a kind that belongs to no call, oldest first."""
    await index.catch_up(log.database)
    query = """SELECT idx, leaf, sealed FROM entries e JOIN records USING (idx)
               WHERE +e.idx >= ? AND e.call IS NULL AND e.kind = ?"""
    async for page in pages(log.database, query, 0, kind):
        for idx, text, sealed in page:
            payload = await log.open(leaf := read_leaf(idx, text), sealed)
            yield leaf, payload.context if payload else {}


async def span_of(reader: Reader, size: int, since_us: int | None, until_us: int | None) -> tuple[int, int]:
    """The indexes from `since_us` up to, and not including, `until_us`. Time never decreases, so halving finds them."""

    async def first_at(time_us: int) -> int:
        low, high = 0, size
        while low < high:
            middle = (low + high) // 2
            rows = await reader.fetch("SELECT leaf FROM records WHERE idx = ?", middle)
            if read_leaf(middle, rows[0][0] if rows else None)["time"] < time_us:
                low = middle + 1
            else:
                high = middle
        return low

    return (0 if since_us is None else await first_at(since_us), size if until_us is None else await first_at(until_us))
