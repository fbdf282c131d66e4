"""The crossing between the legacy era, with `initialize` and sessions, and the stateless modern one."""
