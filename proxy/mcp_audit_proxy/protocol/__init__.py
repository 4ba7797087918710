"""JSON-RPC frames, server-sent events and the two eras of MCP. Values in, values out."""
