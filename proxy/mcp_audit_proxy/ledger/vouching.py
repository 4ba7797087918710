"""What grants a right is read from its record, so that a row planted in the database grants nothing."""

from typing import Any

import orjson

from mcp_audit_proxy.ledger.cipher import Cipher
from mcp_audit_proxy.ledger.head import LEAF_MAC
from mcp_audit_proxy.ledger.merkle import leaf_hash
from mcp_audit_proxy.plugin import Reader
from mcp_audit_proxy.store import index


def is_authentic(system: Cipher, leaf: object, mac: object) -> bool:
    """Whether a holder of the keys wrote this leaf."""
    return isinstance(leaf, bytes) and mac == system.mac(LEAF_MAC + leaf_hash(leaf))


async def authentic_leaves(
    reader: Reader, system: Cipher, kind: str, ns: str | None, **fields: str
) -> list[dict[str, Any]]:
    """Those of a kind that belong to no call, in one chain or in any. It writes nothing, not even to the index."""
    indexed, _ = await index.extent(reader)
    wanted = {"kind": kind, **({} if ns is None else {"ns": ns})}
    by_column = "".join(f" AND e.{name} = ?" for name in wanted)
    by_leaf = " AND ".join(f"{{leaf}} ->> '{name}' = ?" for name in wanted | fields)
    query = f"""
        SELECT leaf, mac FROM entries e JOIN records USING (idx) WHERE e.call IS NULL {by_column} AND {by_leaf}
        UNION ALL SELECT leaf, mac FROM records WHERE idx >= ? AND {by_leaf}"""
    values = (wanted | fields).values()
    rows = await reader.fetch(query, *wanted.values(), *values, indexed, *values)
    return [orjson.loads(leaf) for leaf, mac in rows if is_authentic(system, leaf, mac)]
