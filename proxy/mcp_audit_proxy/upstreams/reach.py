"""A stdio server runs as our own user, so one that is given a folder above the keys hands them to any caller."""

import os
from pathlib import Path

import structlog

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.settings import Settings, UpstreamSettings

log = structlog.get_logger()


def check_reach(name: str, upstream: UpstreamSettings, settings: Settings, *, local: bool) -> None:
    """Refuse it if others can call it and nobody chose where the keys are. Otherwise warn."""
    keys = settings.keys_folder.resolve()
    above = {str(folder) for folder in (keys, *keys.parents)}
    for argument in upstream.args:
        if (named := argument.rpartition("=")[2]) and _resolved(named, upstream.cwd) in above:
            problem = f'upstream "{name}" is given the folder {named}, and the keys of the log are inside that'
            hint = "give it a narrower folder, or choose the data folder yourself, with MCP_AUDIT_HOME"
            # `--base-path=/` names no folder.
            if not local and argument[-2:] != "=/" and settings.keys_folder == Settings().keys_folder:
                raise ProxyError(problem, hint)
            log.warning(problem, hint=hint)


def _resolved(text: str, cwd: str | None) -> str:
    return os.path.realpath(Path(cwd or ".", os.path.expanduser(text)))  # noqa: PTH111 - the other raises for ~unknown
