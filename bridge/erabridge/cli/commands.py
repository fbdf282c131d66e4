"""What the commands add to click: headings in the help, and a server at the end of the line."""

from typing import Any

import click

from erabridge.options import StartError


class HeadedOption(click.Option):
    def __init__(self, *arguments: Any, heading: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.heading = heading


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                sections.setdefault(option.heading if isinstance(option, HeadedOption) else "Options", []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


class ServerCommand(Command):
    """The words that are no options name a server. They are left in the context's `args`."""

    allow_extra_args = True
    allow_interspersed_args = False

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "(URL | -- COMMAND ARGS...)"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, server, _ = self.make_parser(ctx).parse_args(list(args))
        if server and "://" in server[0]:
            ctx.allow_interspersed_args = True
        elif any(word.startswith("-") for word in server) and "--" not in args[: -len(server)]:
            # Either guess could do harm: a lost --deny-tool, or docker's -e taken for ours.
            raise StartError(
                "the server's options cannot be told from erabridge's: put -- before its command, as in "
                f"`{ctx.command_path} [OPTIONS] -- npx -y some-server`"
            )
        return super().parse_args(ctx, args)
