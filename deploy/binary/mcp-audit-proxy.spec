# For PyInstaller. The executable unpacks itself at every start, so whatever is left out makes each one quicker.
import re

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

OTHER_AWS_SERVICES = re.compile(r"(botocore|boto3)/data/(?!(s3|sts|sso|sso-oidc)/)[^/]+/")

analysis = Analysis(
    ["main.py"],
    # These are imported by name, when they are first used.
    hiddenimports=[
        *collect_submodules("mcp_audit_proxy"),
        *collect_submodules("mcp_audit_memory"),
        *collect_submodules("aioboto3.s3"),
        *collect_submodules("aiobotocore"),
        *collect_submodules("asyncpg"),
        *("aioboto3", "anthropic", "mcp.client.oauth"),
    ],
    datas=[*collect_data_files("mcp_audit_proxy"), *copy_metadata("mcp-audit-proxy", recursive=True)],
    excludes=["huggingface_hub", "onnxruntime", "tokenizers", "readline", "rich", "setuptools", "tkinter"],
)
datas = [entry for entry in analysis.datas if not OTHER_AWS_SERVICES.match(entry[0])]
EXE(PYZ(analysis.pure), analysis.scripts, analysis.binaries, datas, name="mcp-audit-proxy", strip=False, upx=False)
