"""The side that talks to the server.

A `Link` carries messages over one transport. A `Connection` pairs requests with their replies over one link. A `Server`
opens connections, and finds out what the server speaks.
"""
