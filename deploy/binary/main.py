"""The single executable's entry point. It undoes what PyInstaller has set, which servers must not inherit."""

import os

from mcp_audit_proxy.__main__ import main

for name in [name for name in os.environ if name.startswith("_PYI_")]:
    del os.environ[name]
if (libraries := os.environ.pop("LD_LIBRARY_PATH_ORIG", None)) is None:
    os.environ.pop("LD_LIBRARY_PATH", None)
else:
    os.environ["LD_LIBRARY_PATH"] = libraries

main()
