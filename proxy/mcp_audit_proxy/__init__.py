"""No tool runs, and no result is released, until a signed record of it is on disk.

A front turns bytes into frames. The gateway admits each one, records it, forwards it to an
upstream, records what comes back and only then releases it. The ledger chains, signs and
commits those records to the store, and `evidence` reads them back.
"""

__version__ = "0.1.0"
