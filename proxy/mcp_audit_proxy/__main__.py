"""The installed command, and `python -m mcp_audit_proxy`."""

import gc
import sys


def main() -> None:
    gc.set_threshold(20_000)
    # structlog imports rich wherever it is installed, for tracebacks that we never print: a sixth of start-up.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
    from mcp_audit_proxy import cli

    cli.main()


if __name__ == "__main__":
    main()
