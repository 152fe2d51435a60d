"""`commarl list`: the methods, environments, pretrained policies and settings."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from commarl.errors import UserError, format_unknown_name

if TYPE_CHECKING:
    from commarl.configuration.catalog import CatalogTable

TOPICS = ("methods", "environments", "teams", "settings")
DEFAULT_TOPICS = ("methods", "environments", "teams")
TOPIC_ALIASES = {"algs": "methods", "envs": "environments", "tasks": "environments", "pretrained": "teams"}
SETTINGS_PAGE_HEADER = """\
# Settings

This page is written by `commarl list settings --markdown > docs/settings.md`. A default is the value that a setting has
when no [config file](configs.md) names it. To see the values of one run:
`commarl list settings --config=ALG --env-config=ENV`.
"""


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument("topic", nargs="?", help=f"{', '.join(TOPICS)} (default: all except settings)")
    parser.add_argument(
        "keyword", nargs="?", default="", metavar="word", help="show only the rows or tables that contain this text"
    )
    parser.add_argument("--config", metavar="ALG", help="show this method's settings and their values")
    parser.add_argument("--env-config", metavar="ENV", help="the environment for --config (sc2)")
    parser.add_argument("--markdown", action="store_true", help="write Markdown, as in docs/settings.md")


def run_command(arguments: Namespace) -> int:
    topic = TOPIC_ALIASES.get(arguments.topic, arguments.topic)
    if topic not in (None, *TOPICS):
        raise UserError(format_unknown_name("topic", topic, TOPICS))
    if (arguments.config or arguments.env_config) and not (arguments.config and topic == "settings"):
        raise UserError("for the settings of one run: commarl list settings --config=ALG [--env-config=ENV]")

    tables = [_filter_rows(table, arguments.keyword) for table in _load_tables(topic, arguments)]
    tables = [table for table in tables if table.rows]
    if arguments.keyword and not tables:
        raise UserError(f"none of the {topic} mentions '{arguments.keyword}'.")
    if arguments.markdown:
        sections = [_format_markdown(table) for table in tables]
        if topic == "settings":
            sections.insert(0, SETTINGS_PAGE_HEADER)
        print("\n".join(sections), end="")
    else:
        _print_tables(tables)
        if topic is None:
            print("For the settings and their descriptions: commarl list settings [WORD] [--config=ALG]")
    return 0


def _load_tables(topic: str | None, arguments: Namespace) -> list["CatalogTable"]:
    from commarl.configuration import catalog
    from commarl.configuration.config import load_config

    if arguments.config:
        return catalog.describe_run_settings(load_config(arguments.config, arguments.env_config or "sc2"))
    table_builders = {
        "methods": catalog.describe_methods,
        "environments": catalog.describe_environments,
        "teams": catalog.describe_pretrained_policies,
        "settings": catalog.describe_all_settings,
    }
    topics = [topic] if topic else DEFAULT_TOPICS
    return [table for name in topics for table in table_builders[name]()]


def _filter_rows(table: "CatalogTable", keyword: str) -> "CatalogTable":
    """Keep the rows that contain `keyword`, or all rows if the title does."""
    rows = [row for row in table.rows if keyword.casefold() in " ".join([table.title, *row]).casefold()]
    return table._replace(rows=rows)


def _format_markdown(table: "CatalogTable") -> str:
    rows = [table.header, ["---"] * len(table.header)]
    for name, *other_cells in table.rows:
        rows.append([f"`{name}`" if name else "", *other_cells])
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows)
    return f"## {table.title}\n\n" + "".join(f"| {line} |\n" for line in lines)


def _print_tables(tables: list["CatalogTable"]) -> None:
    from rich.console import Console

    from commarl.utils.tables import render_table

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # one line per row, for grep
    for table in tables:
        console.print(table.title, style="bold")
        print(render_table(table.header, table.rows, console=console))
