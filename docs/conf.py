"""The Sphinx site that `make docs` builds. The pages stay plain Markdown."""

import fnmatch
import re
import sys
from importlib import metadata
from pathlib import Path

DOCS = Path(__file__).parent
sys.path[:0] = [str(DOCS), str(DOCS.parent)]

# The sidebar. A page goes where it is named, or else under the first pattern that it matches.
SECTIONS = {
    "Start": "tutorial guides/celery guides/migrating",
    "Write jobs": """guides/tasks guides/retries guides/flows guides/steps guides/scheduling
        guides/unique-jobs guides/limiters guides/backpressure guides/schedules guides/outcomes
        guides/search guides/streams guides/middleware guides/testing""",
    "Integrate": "guides/transactions guides/services guides/django guides/fastapi guides/tracing",
    "Run in production": """guides/production guides/workers guides/servers guides/memory
        guides/deploying guides/changing-tasks guides/dashboard guides/troubleshooting guides/*""",
    "Explanation": "explanation/how-it-works explanation/guarantees explanation/*",
    "Reference": "reference/api/index reference/cli reference/* glossary",
    "Project": "changelog development *",
}

project = "EchoMQ"
release = metadata.version("echomq")
extensions = ["myst_parser", "api_reference"]
default_role = "py:obj"  # A name in backticks in a docstring is a link.
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"
myst_heading_anchors = 6
smartquotes_action = "D"  # Dashes only: quotes in the text are often those of Python.

html_theme = "furo"
html_title = f"EchoMQ {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_search_scorer = str(DOCS / "search_scorer.js")
html_show_copyright = False
html_copy_source = False


def sidebar(pages):
    """The hidden tables of contents that end the front page."""
    named = {entry for entries in SECTIONS.values() for entry in entries.split()}
    left = {p for p in pages if p in named or not p.startswith("reference/api/")} - {"index"}
    for caption, entries in SECTIONS.items():
        section = []
        for entry in entries.split():
            matches = fnmatch.filter(left - (named - {entry}), entry)
            section += sorted(matches)
            left -= set(matches)
        yield "\n".join(["```{toctree}", ":hidden:", f":caption: {caption}", "", *section, "```"])


def adapt_page(app, page, source):
    """Add the sidebar and the changelog, and point links to the repository's root into the site."""
    (text,) = source
    if page == "index":
        text = "\n\n".join([text, *sidebar(app.env.found_docs)])
    elif page == "reference/api/index":
        pages = re.findall(r"\]\((\w+)\.md\)", text)
        text += "\n".join(["\n```{toctree}", ":hidden:", "", *pages, "```"])
    elif page == "changelog":
        changelog = DOCS.parent / "CHANGELOG.md"
        app.env.note_dependency(changelog)
        text = (
            changelog.read_text().replace("](docs/", "](").replace("](examples/", "](../examples/")
        )
    text = re.sub(r"\]\((\.\./)+CHANGELOG\.md", "](/changelog.md", text)
    source[0] = re.sub(r"\]\((\.\./)*README\.md[^)]*", "](/index.md", text)


def setup(app):
    app.connect("source-read", adapt_page)
