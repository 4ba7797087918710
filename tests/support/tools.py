"""Programs that `make tools` installs. A test that needs a missing one is skipped."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
TOOLS = ROOT / ".tools"
_FOLDERS = ("node/bin", "npm/node_modules/.bin", "postgres/bin", "minio/bin", "kubernetes/bin")
PATH = os.pathsep.join([*(str(TOOLS / folder) for folder in _FOLDERS), os.environ["PATH"]])


def program(name, hint="run `make tools`"):
    return shutil.which(name, path=PATH) or pytest.skip(f"{name} is missing; {hint}")


def tool_path(name):
    path = TOOLS / name
    return path if path.exists() else pytest.skip(f"{name} is missing; run `make tools`")
