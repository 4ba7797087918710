"""`${...}` in a file, as MCP clients write it. One that has no value stops start-up."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcp_audit_proxy.errors import ProxyError

_REFERENCE = re.compile(r"\$(\$?)\{((?:[^{}]|\{[^{}]*\})*)\}")
_NAME = re.compile(r"(?:env:)?([A-Za-z_][\w()]*)(?::-(.*))?", re.DOTALL)


class Variables:
    def __init__(self, environment: Mapping[str, str], folder: Path) -> None:
        self._environment = environment
        project = folder.parent if folder.name in (".vscode", ".cursor") else folder
        self._fixed = {
            "namespace": "${namespace}",
            "userHome": str(Path.home()),
            "workspaceFolder": str(project),
            "workspaceFolderBasename": project.name,
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def expand(self, value: Any, place: str) -> Any:
        if isinstance(value, dict):
            return {key: self.expand(inner, f"{place}.{key}".lstrip(".")) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.expand(inner, f"{place}[{number}]") for number, inner in enumerate(value)]
        if isinstance(value, str):
            return _REFERENCE.sub(lambda found: found[0][1:] if found[1] else self._value(found[2], place), value)
        return value

    def _value(self, reference: str, place: str) -> str:
        if reference in self._fixed:
            return self._fixed[reference]
        if not (named := _NAME.fullmatch(reference)):
            asked = reference.startswith("input:")
            reason = "asks the editor for a value, and there is no editor here" if asked else "is not a variable"
            hint = "use an environment variable, as ${NAME}" if asked else "to keep it as text, write $${"
            raise ProxyError(f'"{place}": ${{{reference}}} {reason}', hint)
        name, default = named.groups()
        if default is not None:
            return self._environment.get(name) or str(self.expand(default, place))
        if name not in self._environment:
            raise ProxyError(f'"{place}": the variable {name} is not set', f"export it, or write ${{{name}:-default}}")
        return self._environment[name]
