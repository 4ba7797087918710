"""FastMCP as a proxy: `fastmcp_proxy.py PORT URL` or `fastmcp_proxy.py PORT COMMAND ARG...`"""

import sys

from fastmcp.server import create_proxy

port, first, *rest = sys.argv[1:]
target = first if first.startswith("http") else {"mcpServers": {"echo": {"command": first, "args": rest}}}
create_proxy(target).run("http", show_banner=False, host="127.0.0.1", port=int(port), log_level="warning")
