"""Takes each request to the right connection, and stands in for whatever one era has and the other lacks.

|               | legacy server                      | modern server                      |
| legacy client | `DirectSession`                    | `EmulatedSession`, `ModernBackend` |
| modern client | `Parking`, `Pool`, `SharedSession` | `ModernBackend`                    |

A `Lane` holds all of these for one caller. Legacy clients that share a server's sessions are an `EmulatedSession` in
front of the `Pool`.
"""
