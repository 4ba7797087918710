"""`python -m tests.fuzz [SECONDS [TARGET...]]` fuzzes each target. An input that breaks one is kept in `found/`."""

import multiprocessing
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mcp_audit_proxy"]):
    from tests.fuzz.targets import FOUND, SEEDS


def fuzz(target, seconds, corpus):
    for number, seed in enumerate(SEEDS[target]):
        Path(corpus, str(number)).write_bytes(seed)

    def keeping(data):
        try:
            target(data)
        except Exception:
            (FOUND / f"{target.__name__}-{sha256(data).hexdigest()[:8]}").write_bytes(data)
            raise

    options = [f"-max_total_time={seconds}", f"-artifact_prefix={FOUND / target.__name__}-", "-timeout=5"]
    atheris.Setup([sys.argv[0], corpus, *options, "-verbosity=0", "-print_final_stats=1"], keeping)
    atheris.Fuzz()


seconds, *names = sys.argv[1:] or ["60"]
broken = []
for target in (one for one in SEEDS if not names or one.__name__ in names):
    with tempfile.TemporaryDirectory() as corpus:
        # The fuzzer ends its process.
        (process := multiprocessing.get_context("fork").Process(target=fuzz, args=(target, seconds, corpus))).start()
        process.join()
    broken += [target.__name__] * bool(process.exitcode)
sys.exit(f"broken: {', '.join(broken)}" if broken else 0)
