"""A store with a month of varied calls, written by the gateway's own journal under a clock that is set back.

Relaying a million calls takes minutes, and gives a log in which all have the same hour, caller and tool.
"""

import asyncio
import itertools
import math
import random
import time
from types import SimpleNamespace
from unittest import mock

import orjson

from mcp_audit_proxy import app
from mcp_audit_proxy.access.identity import Identity, Standing
from mcp_audit_proxy.access.tokens import create_token
from mcp_audit_proxy.config.load import load_settings
from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.gateway.journal import Journal
from mcp_audit_proxy.ledger import appender
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.settings import UpstreamSettings
from mcp_audit_proxy.store import activity
from mcp_audit_proxy.upstreams.base import Upstream

DAY_SECONDS = 86_400
TOOLS = {
    "orders": ("look_up_order", "list_orders", "refund_order", "cancel_order"),
    "github": ("search_code", "get_issue", "create_pull_request"),
    "files": ("read_file", "list_directory", "write_file"),
}
TEAMS = ("support", "billing", "code-review", "research", "sales")
NAMESPACES = (*TEAMS, *(f"n8n/user-{number}" for number in range(45)))
SESSION_CALLS = 40


def _skewed(choices: list, count: int, chance: random.Random) -> list:
    return chance.choices(choices, [1 / place**1.4 for place in range(1, len(choices) + 1)], k=count)


async def fill(environment: dict[str, str], calls: int, days: int = 30) -> None:
    chance, began = random.Random(calls), time.time() - days * DAY_SECONDS
    # The busiest hour has several times the calls of the quietest.
    steps = range(days * 96)
    weights = [1.3 + math.sin((began / DAY_SECONDS + step / 96) * math.tau - 2) + chance.random() for step in steps]
    due = [round(calls * share / sum(weights)) for share in itertools.accumulate(weights, initial=0)]
    clock = SimpleNamespace(time_ns=lambda: int(began * 1e9))
    with mock.patch.object(appender, "time", clock):
        async with app.open_store(load_settings(environment, {}), create=True) as log:
            journal, callers = Journal(log.ledger), []
            for name in NAMESPACES:
                principal = f"{name}-agent" if name in TEAMS else "workflow"
                token, _ = await create_token(log, name, principal, ["call"], None, {})
                callers.append(Identity(token.namespace, principal, token.id, frozenset(), Standing()))
            tools = [(Upstream(name, UpstreamSettings()), tool) for name, own in TOOLS.items() for tool in own]
            chance.shuffle(tools)

            async def call(number: int, identity: Identity, upstream: Upstream, tool: str) -> None:
                caller = Caller(identity, {}, None, f"run-{number // SESSION_CALLS}", "benchmark 1")
                text = f"order {number:07} " + "of a customer who asked for delivery before noon " * 3
                frame = frames.own_frame("tools/call", {"name": tool, "arguments": {"text": text}}, number)
                made = journal.new_call(caller, upstream, frame, tool, listed=True)
                if (luck := chance.random()) < 0.008:
                    await journal.refusal(made, frames.Refusal(frames.FORBIDDEN, "denied"), frame.raw, len(frame.raw))
                    return
                await journal.request(made, frame, {}, None)
                made.started_ns = time.monotonic_ns() - int(chance.lognormvariate(3.6, 0.8) * 1e6)
                result = {"content": [{"type": "text", "text": text}], "isError": luck < 0.035}
                answer = orjson.dumps({"jsonrpc": "2.0", "id": number, "result": result})
                await journal.result(made, "tool_error" if result["isError"] else "ok", answer, {})

            for step in steps:
                clock.time_ns = lambda at=began + (step + 1) * 900: int(at * 1e9)
                numbers = range(due[step], due[step + 1])
                chosen = zip(numbers, *(_skewed(some, len(numbers), chance) for some in (callers, tools)), strict=True)
                await asyncio.gather(*(call(number, who, *what) for number, who, what in chosen))
            await activity.catch_up(log.database)
