"""Where each MCP client keeps its servers."""

import os
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_config_path


class Client(NamedTuple):
    files: list[Path]
    """The user's own, the main one first."""
    project_files: tuple[str, ...]
    """Shared with a team, so not to be given this machine's paths unless asked for by name."""
    beyond_reach: str


def clients() -> dict[str, Client]:
    def settings_of(application: str) -> Path:
        return user_config_path(application, appauthor=False, roaming=True)

    home, code = Path.home(), settings_of("Code") / "User"
    copilot = Path(os.environ.get("COPILOT_HOME") or home / ".copilot") / "mcp-config.json"
    return {
        "claude-desktop": Client(
            [settings_of("Claude") / "claude_desktop_config.json"], (), "its hosted connectors and its extensions"
        ),
        "claude-code": Client(
            [Path(os.environ.get("CLAUDE_CONFIG_DIR") or home) / ".claude.json"],
            (".mcp.json",),
            "its hosted connectors and plugins' servers",
        ),
        "cursor": Client([home / ".cursor/mcp.json"], (".cursor/mcp.json",), "servers that extensions add"),
        "vscode": Client(
            [code / "mcp.json", code / "settings.json", copilot, *sorted(code.glob("profiles/*/mcp.json"))],
            (".vscode/mcp.json", ".mcp.json"),
            "servers that extensions add",
        ),
    }
