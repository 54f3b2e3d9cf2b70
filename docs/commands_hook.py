"""A MkDocs hook that fills the page of commands from their `--help`."""

from typer.testing import CliRunner

from accelerator_server import command as server
from delegate.cli import commands


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "reference/commands.md":
        return markdown
    names = [command.__name__ for job in commands.JOBS.values() for command, _ in job]
    sections = [_section(commands.app, "delegate", *words) for words in [[], *zip(names)]]
    return "\n".join([markdown, *sections, _section(server.app, "accelerator-server")])


def _section(app, program, *words):
    done = CliRunner().invoke(app, [*words, "--help"], prog_name=program, catch_exceptions=False)
    return f"## {' '.join([program, *words])}\n\n```text\n{done.output}```\n"
