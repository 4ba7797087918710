"""Makes `python -m mcp_audit_proxy` the same as the installed command."""

from mcp_audit_proxy.cli import main

main()
