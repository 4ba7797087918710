"""`python -m benchmarks [PART...]` runs every part, or those named."""

import argparse

import uvloop

from benchmarks import (
    desktop,
    guests,
    interfaces,
    locomo,
    memory,
    moving_in,
    neighbours,
    policy,
    relay,
    replicas,
    soak,
    stores,
)

PARTS = {
    "stdio": relay.stdio,
    "http": relay.http,
    "interfaces": interfaces.interfaces,
    "neighbours": neighbours.neighbours,
    "guests": guests.guests,
    "policy": policy.policy,
    "desktop": desktop.desktop,
    "memory": memory.memory,
    "locomo": locomo.locomo,
    "replicas": replicas.replicas,
    "stores": stores.stores,
    "import": moving_in.moving_in,
    "soak": soak.soak,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
parser.add_argument("--seconds", type=float, default=3, help="the length of one round")
options = parser.parse_args()
for part in options.parts or PARTS:
    uvloop.run(PARTS[part](options.seconds))
