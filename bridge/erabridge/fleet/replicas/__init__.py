"""Several bridges as one. A request that needs what another replica holds *hops* there over HTTP.

Redis says who is alive and who owns each caller's state, and keeps the tasks and the rollouts.
"""
