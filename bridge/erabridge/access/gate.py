"""One server, with the stages that its options put before its route."""

from erabridge.access.audit import Audit
from erabridge.access.confirmation import Confirmation
from erabridge.access.filters import NoUrlQuestions, OfferedRevisions, PrivateCaching
from erabridge.access.policy import Policy
from erabridge.access.screen import Filter, Screen
from erabridge.access.sealing import Sealing
from erabridge.calls import Origin, Serve
from erabridge.host import Host
from erabridge.options import Options, StartError
from erabridge.route.route import Route
from erabridge_adapters import revisions
from erabridge_adapters.messages import Message


class Gate:
    """A request passes audit, policy, validation, confirmation and the filters, in that order."""

    def __init__(self, options: Options, host: Host, last_filter: Filter | None = None) -> None:
        access = host.access
        if access.is_authenticated and options.sharing == "single":
            raise StartError(
                "--sharing single would put all callers on one session, so it cannot go with authentication"
            )
        self.options, self.route = options, Route(options, host)
        self.audit = Audit(options.audit, options.name, self.route.spoken_with) if options.audit else None
        has_policy = options.allow_tools or options.deny_tools or options.deny_resources
        policy = Policy(options, self.audit) if has_policy else None
        self.judges_bodies = bool(has_policy or options.confirm_tools)
        self.sealing: Sealing | None = None
        if access.is_authenticated or host.is_fleet or options.confirm_tools:
            self.sealing = Sealing(
                options.identity, host.keeper.lasting, options.limits.answer_wait, self.route.board.key_of
            )
        filters = [each for each in (self.sealing, policy, *self._other_filters(host), last_filter) if each is not None]
        self._screen = Screen(filters, self.route.serve) if filters else None
        self.serve: Serve = self.route.serve if self._screen is None else self._screen.serve
        if options.confirm_tools:
            self.serve = Confirmation(options.confirm_tools, self.audit, self.serve).serve
        self._validation = None
        if options.validate:
            from erabridge.access.validation import Validation

            self._validation = Validation(options.limits, self.serve)
            self.serve = self._validation.serve
        if policy is not None:
            self.serve = policy.stage(self.serve)
        if self.audit is not None:
            self.serve = self.audit.stage(self.serve)

    @property
    def gates(self) -> "list[Gate]":
        return [self]

    async def open(self) -> None:
        await self.route.server.dialer.prepare()

    def notify(self, notification: Message, origin: Origin) -> None:
        self.route.notify(notification, origin if self._screen is None else self._screen.origin_for(origin))

    async def close(self) -> None:
        await self.route.close()
        if self._validation is not None:
            await self._validation.workers.close()
        if self.audit is not None:
            self.audit.close()

    def _other_filters(self, host: Host) -> list[Filter]:
        options, filters = self.options, list[Filter]()
        if options.front is not None:
            filters.append(OfferedRevisions(revisions.matching(options.front)))
        if host.access.is_authenticated:
            filters.append(PrivateCaching())
            if options.url and not host.access.forward_auth:
                filters.append(NoUrlQuestions(self.route.server.dialer, options.name))
        return filters
