"""Logging in to a server. `Login` is what a link uses; the rest is imported only once a server asks for a login."""
