"""What a caller may use. Every rule that applies must allow it, so adding a rule never grants anything.

Decisions are cached, so a call costs the same under a hundred rules as under none.
"""

import functools
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.settings import Limit, Rule, Settings

_CACHED = 8192


def _loosely(name: str, pattern: str) -> bool:
    """For whatever restricts: letter case is ignored, since some servers ignore it in a tool's name."""
    return fnmatchcase(name.casefold(), pattern.casefold())


def names_tool(pattern: str, upstream: str, tool: str, match: Callable[[str, str], bool] = _loosely) -> bool:
    """A pattern names a tool as its upstream does or, if it holds `__`, as a guest's is shown."""
    return match(tool, pattern) or ("__" in pattern and match(f"{upstream}__{tool}", pattern))


def _concerns(rule: Rule | Limit, identity: Identity, upstream: str) -> bool:
    # A rule for a namespace also holds for the users that it delegates to.
    names = (identity.namespace.name, identity.tenant.name)
    return any(fnmatchcase(name, rule.namespace) for name in names) and fnmatchcase(upstream, rule.upstream)


class Policy:
    def __init__(self, settings: Settings) -> None:
        own = (Rule(upstream=name, allow=one.allow, deny=one.deny) for name, one in settings.upstreams.items())
        self._rules = [rule for rule in (*settings.policy, *own) if rule.deny or "*" not in rule.allow]
        self._limits = settings.limits
        self.reaches = functools.lru_cache(_CACHED)(self._reaches)
        self.rules_for = functools.lru_cache(_CACHED)(self._rules_for)
        self.allows = functools.lru_cache(_CACHED)(self._allows)
        self.limits_for = functools.lru_cache(_CACHED)(self._limits_for)

    def _rules_for(self, identity: Identity, upstream: str) -> Sequence[Rule]:
        rules = [rule for rule in self._rules if _concerns(rule, identity, upstream)]
        return rules if (tools := identity.terms.tools) is None else [*rules, Rule(allow=list(tools))]

    def _reaches(self, identity: Identity, upstream: str, scope: str) -> bool:
        """May the caller use this upstream at all: its resources and prompts, and whichever tools are allowed?"""
        named = identity.terms.upstreams is None or any(fnmatchcase(upstream, one) for one in identity.terms.upstreams)
        barred = any("*" in rule.deny or not rule.allow for rule in self.rules_for(identity, upstream))
        return scope in identity.scopes and named and not barred

    def _allows(self, identity: Identity, upstream: str, tool: str) -> bool:
        return all(
            any(names_tool(pattern, upstream, tool, fnmatchcase) for pattern in rule.allow)
            and not any(names_tool(pattern, upstream, tool) for pattern in rule.deny)
            for rule in self.rules_for(identity, upstream)
        )

    def _limits_for(self, identity: Identity, upstream: str, tool: str) -> Sequence[Limit]:
        concerned = (limit for limit in dict.fromkeys(self._limits) if _concerns(limit, identity, upstream))
        return [limit for limit in concerned if names_tool(limit.tool, upstream, tool)]
