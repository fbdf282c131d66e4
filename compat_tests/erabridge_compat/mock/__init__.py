"""A strict server of exactly one revision, with every feature of that revision."""
