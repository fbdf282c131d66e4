"""One server, with the stages that its options put before its route."""

from dataclasses import fields, replace
from typing import TYPE_CHECKING

from erabridge.access.audit import Audit
from erabridge.access.confirmation import Confirmation
from erabridge.access.filters import NoUrlQuestions, OfferedRevisions, PrivateCaching
from erabridge.access.policy import Policy
from erabridge.access.screen import Filter, Screen
from erabridge.access.sealing import Sealing
from erabridge.calls import Call, Origin, Serve
from erabridge.host import Host
from erabridge.options import POLICY, Options, StartError, group_of
from erabridge.route.route import Route
from erabridge_adapters import revisions
from erabridge_adapters.messages import Message

if TYPE_CHECKING:
    from erabridge.access.validation import Validation

_CHANGEABLE = {"task_after", "limits", *(field.name for field in fields(Options) if group_of(field.name) == POLICY)}


class Gate:
    """A request passes audit, policy, validation, confirmation and the filters, in that order.

    A fleet's gate can take other options while its route, and so the server's sessions, stay.
    """

    serve: Serve

    def __init__(self, options: Options, host: Host, *last_filters: Filter) -> None:
        access = host.access
        if access.is_authenticated and options.sharing == "single":
            raise StartError(
                "--sharing single would put all callers on one session, so it cannot go with authentication"
            )
        self.options = options = replace(options, limits=replace(options.limits))  # Its own, for `reconfigure`.
        self.route = Route(options, host)
        self.sealing: Sealing | None = None
        if access.is_authenticated or host.is_fleet or options.confirm_tools:
            self.sealing = Sealing(options.identity, host.keeper.lasting, options.limits, self.route.board.key_of)
        self._rules = _Rules()
        self._audits: dict[str, Audit] = {}
        """Earlier ones too, since a running call ends in the file that it began under."""
        self._validation: Validation | None = None
        rules = self._rules if host.is_fleet or _has_policy(options) or options.front else None
        filters = [each for each in (self.sealing, rules, *self._for_callers(host), *last_filters) if each is not None]
        self._screen = Screen(filters, self.route.serve) if filters else None
        self.prepare(options)
        self._set_stages()

    @property
    def gates(self) -> "list[Gate]":
        return [self]

    def can_take(self, options: Options) -> bool:
        """Whether these options reach or start the server in the same way."""
        own = self.options
        is_same = own == replace(options, **{name: getattr(own, name) for name in _CHANGEABLE})
        return is_same and own.limits.message_size == options.limits.message_size  # A link reads it once.

    def prepare(self, options: Options) -> None:
        """Do the part of `reconfigure` that can fail. Raises StartError."""
        if options.audit and options.audit not in self._audits:
            self._audits[options.audit] = Audit(options.audit, options.name, self.route.spoken_with)

    def reconfigure(self, options: Options) -> None:
        """Take prepared options from the next request on."""
        limits = self.options.limits
        vars(limits).update(vars(options.limits))  # In place, since every part of the route holds this one object.
        self.options = self.route.options = replace(options, limits=limits)
        self._set_stages()

    async def open(self) -> None:
        await self.route.server.dialer.prepare()

    def notify(self, notification: Message, origin: Origin) -> None:
        self.route.notify(notification, origin if self._screen is None else self._screen.origin_for(origin))

    async def close(self) -> None:
        await self.route.close()
        if self._validation is not None:
            await self._validation.workers.close()
        for audit in self._audits.values():
            audit.close()

    def _set_stages(self) -> None:
        options = self.options
        self.audit = self._audits[options.audit] if options.audit else None
        policy = Policy(options, self.audit) if _has_policy(options) else None
        offered = None if options.front is None else OfferedRevisions(revisions.matching(options.front))
        self._rules.filters = [each for each in (policy, offered) if each is not None]
        self.judges_bodies = bool(policy or options.confirm_tools or options.validate)
        serve: Serve = self.route.serve if self._screen is None else self._screen.serve
        self._after_approval = serve if policy is None else policy.stage(serve)
        if options.confirm_tools:
            serve = Confirmation(options.confirm_tools, self.audit, serve, self._serve_approved).serve
        self._after_validation = serve
        if options.validate:
            from erabridge.access.validation import Validation

            self._validation = self._validation or Validation(options.limits, self._serve_valid)
            serve = self._validation.serve
        if policy is not None:
            serve = policy.stage(serve)
        self.serve = serve if self.audit is None else self.audit.stage(serve)

    def _serve_valid(self, call: Call) -> None:
        self._after_validation(call)

    def _serve_approved(self, call: Call) -> None:
        """The policy judges it again, since it may have been edited while the user was asked."""
        self._after_approval(call)

    def _for_callers(self, host: Host) -> list[Filter]:
        if not host.access.is_authenticated:
            return []
        if self.options.url and not host.access.forward_auth:
            return [PrivateCaching(), NoUrlQuestions(self.route.server.dialer, self.options.name)]
        return [PrivateCaching()]


class _Rules(Filter):
    """Stands in the screen for the filters that other options replace. The screen stays, as it knows the sessions."""

    filters: list[Filter]

    def request(self, request: Message, origin: Origin) -> Message:
        for each in self.filters:
            if each.sees(request.method):
                request = each.request(request, origin)
        return request

    def reply(self, reply: Message, request: Message, origin: Origin) -> Message:
        for each in self.filters:
            if each.sees(request.method):
                reply = each.reply(reply, request, origin)
        return reply

    def news(self, message: Message, origin: Origin) -> Message:
        for each in self.filters:
            message = each.news(message, origin)
        return message


def _has_policy(options: Options) -> bool:
    return bool(options.allow_tools or options.deny_tools or options.deny_resources)
