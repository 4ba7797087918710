"""What people write: flags, variables, our TOML, and MCP clients' own JSON."""
