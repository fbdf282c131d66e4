"""Tasks across the eras.

A `Source` follows one task at a server, in that server's era. A `Task` is the bridge's record of it, or of a call that
only the bridge treats as a task. The `Board` keeps the records. Each era's *face* presents them to clients.
"""
