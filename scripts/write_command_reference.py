"""Writes the help text of every `t2r` command as Markdown, for docs/commands.md to include."""

from t2r.cli.main import create_parsers
from t2r.io.atomic import write_atomically

_, command_parsers = create_parsers()
sections = [
    f"## t2r {name}\n\n```text\n{parser.format_help()}```\n"
    for name, parser in command_parsers.items()
]
write_atomically("build/commands.md", "\n".join(sections))
