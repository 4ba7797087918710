"""What a JWT and a hundred rules cost, beside one of the proxy's own tokens and none."""

import tempfile
from pathlib import Path

from benchmarks import subjects
from benchmarks.relay import compare
from benchmarks.report import table
from tests.support.issuer import Issuer

RULES = 100


async def policy(seconds: float) -> None:
    issuer = await Issuer().start()
    rules = "".join(f'[[policy]]\nnamespace = "oidc:*"\nallow = ["e*"]\ndeny = ["drop_{n}_*"]\n' for n in range(RULES))
    rules += '[[limits]]\nrate = "1000000/s"\nconcurrency = 1000\n'
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "audit.toml")).write_text(issuer.toml() + rules)
        with subjects.ours(subjects.ECHO) as plain, subjects.ours(subjects.ECHO, "--config", str(path)) as ruled:
            ruled.token = issuer.token()
            got = await compare({"plain": plain, "ruled": ruled}, 32, 200, seconds)
    await issuer.close()
    table(
        f"A JWT, {RULES} rules that all apply and a limit, 32 clients",
        ["without, calls/s", "with, calls/s", "ratio"],
        [[got["plain"][0], got["ruled"][0], got["ruled"][0] / got["plain"][0]]],
    )
