"""Groups of methods that the protocol treats alike."""

QUESTIONS = frozenset({"elicitation/create", "sampling/createMessage", "roots/list"})

CARRIERS = frozenset({"tools/call", "prompts/get", "resources/read"})
"""The modern requests that may be answered with questions."""

CACHEABLE = frozenset(
    {"server/discover", "tools/list", "prompts/list", "resources/list", "resources/templates/list", "resources/read"}
)

MODERN_ONLY = frozenset({"server/discover", "subscriptions/listen"})

DEPRECATED = {
    "roots/list": "roots",
    "sampling/createMessage": "sampling",
    **dict.fromkeys(("logging/setLevel", "notifications/message"), "logging"),
}
"""The feature that each belongs to."""

LEGACY_ONLY = frozenset(
    {
        "initialize",
        "ping",
        "logging/setLevel",
        "resources/subscribe",
        "resources/unsubscribe",
        "tasks/result",
        "tasks/list",
    }
)

FIRST_REQUESTS = frozenset(
    {
        *("initialize", "ping", "logging/setLevel", "completion/complete"),
        *("tools/list", "tools/call", "prompts/list", "prompts/get"),
        *(
            "resources/list",
            "resources/templates/list",
            "resources/read",
            "resources/subscribe",
            "resources/unsubscribe",
        ),
    }
)
"""The client requests that every legacy SDK knows."""

FIRST_NOTIFICATIONS = frozenset(
    {"notifications/initialized", "notifications/progress", "notifications/roots/list_changed"}
)
"""The client notifications that every legacy SDK knows."""

REQUIRED_STRINGS: dict[str, tuple[tuple[str, ...], ...]] = {
    **dict.fromkeys(("tools/call", "prompts/get"), (("name",),)),
    **dict.fromkeys(("resources/read", "resources/subscribe", "resources/unsubscribe"), (("uri",),)),
    "completion/complete": (("ref", "type"), ("argument", "name"), ("argument", "value")),
    "logging/setLevel": (("level",),),
}
"""The paths in `params` without which a request makes no sense."""
