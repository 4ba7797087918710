"""The servers behind the proxy: HTTP, stdio and built-in, behind one interface."""
