"""The `memory` upstream: notes that outlive a conversation, kept apart by namespace.

It needs no model and no key. A memory is durable and searchable by the time it is acknowledged.
"""

from mcp_audit_memory.checker import MemoryChecker
from mcp_audit_memory.rows import MIGRATIONS
from mcp_audit_memory.tools import TOOLS


class Memory:
    name = "memory"
    migrations = MIGRATIONS
    tools = TOOLS

    def checker(self) -> MemoryChecker:
        return MemoryChecker()
