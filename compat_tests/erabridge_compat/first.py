"""The first revision to have each feature. The kit keeps its own record, so that it can judge the bridge's steps.

A revision's name is a date, so `revision >= first.AUDIO` holds for all later ones too. What a revision took away again
is in `erabridge_adapters.revisions`.
"""

STREAMABLE_HTTP = AUTHORIZATION = AUDIO = ANNOTATIONS = COMPLETIONS = PROGRESS_MESSAGES = "2025-03-26"

ELICITATION = STRUCTURED_OUTPUT = RESOURCE_LINKS = TITLES = "2025-06-18"
META_RULES = VERSION_HEADER = RESOURCE_METADATA = "2025-06-18"

URL_ELICITATION = ICONS = TASKS = SCHEMA_RULES = TOOL_NAME_RULES = STATUS_FOR_ORIGIN = SECURITY_GUIDE = "2025-11-25"

STATELESSNESS = EXTENSIONS = ANY_OUTPUT_TYPE = SCHEMA_BOUNDS = "2026-07-28"
