"""One module for each group, in the order in which they run. The last looks back on all that the others have heard."""

from importlib import import_module

from erabridge_compat.check.case import CASES

for _group in ("contract", "statelessness", "schema_safety", "authorization", "extensions", "failure_handling"):
    import_module(f"{__name__}.{_group}")

__all__ = ["CASES"]
