"""A Sphinx extension that replaces each name on the API pages with its documentation.

Autodoc would show an asyncio twin as a second copy, and miss the options that a TypedDict inherits.
"""

import inspect
import textwrap

from sphinx.ext.napoleon import Config, GoogleDocstring

from tools import api

STYLE = Config(napoleon_use_rtype=False)


class Verbatim(str):
    """Text that a signature shows with no quotes."""

    __repr__ = str.__str__


def signature(entry):
    """With each type in the text of the source, and a default only if it is short."""
    shown = []
    for parameter in api.parameters(entry.value):
        default = parameter.default
        if default is ... or (default is not parameter.empty and len(repr(default)) > 30):
            default = Verbatim("...")
        shown.append(parameter.replace(annotation=verbatim(parameter.annotation), default=default))
    returns = inspect.Signature.empty
    if inspect.isfunction(entry.value):
        returns = verbatim(inspect.signature(entry.value).return_annotation)
    return f"{entry.name}{inspect.Signature(shown, return_annotation=returns)}"


def verbatim(annotation):
    return Verbatim(annotation) if isinstance(annotation, str) else annotation


def description(entry):
    """A parameter in backticks must not link to a method that happens to have its name."""
    text = entry.doc
    for parameter in api.parameters(entry.value):
        text = text.replace(f"`{parameter.name}`", f"``{parameter.name}``")
    return str(GoogleDocstring(text, STYLE))


def directive(entry, is_member=False):
    """The reStructuredText for one entry and its members."""
    value, body = entry.value, [description(entry)]
    if inspect.isclass(value):
        kind = "exception" if issubclass(value, BaseException) else "class"
        head = [signature(entry) if api.parameters(value) else entry.name]
        if kind == "exception":
            bases = " and ".join(f"`{base.__name__}`" for base in value.__bases__)
            body.append(f"A subclass of {bases}.")
        body += [directive(member, is_member=True) for member in api.members(value)]
    elif inspect.isfunction(value):
        kind, head = "method" if is_member else "function", [signature(entry)]
        if entry.twin:
            head.append(signature(entry.twin))
            form = "await" if inspect.iscoroutinefunction(entry.twin.value) else "async for ... in"
            body.append(f"In asyncio code, write ``{form} {entry.twin.name}(...)``.")
        elif inspect.iscoroutinefunction(value):
            head.append(":async:")
    else:
        kind, head = "attribute" if is_member else "type", [entry.name]
        if entry.annotation:
            head.append(f":type: {entry.annotation}")
    content = "\n\n".join(["\n".join(head), *body])
    return f".. py:{kind}:: {textwrap.indent(content, '   ').lstrip()}"


def expand(match):
    module = match[1].rpartition(".")[0]
    entry = api.entry_for(match[1])
    return f"````{{eval-rst}}\n.. py:currentmodule:: {module}\n\n{directive(entry)}\n````\n"


def expand_page(app, page, source):
    if page.startswith("reference/api/"):
        source[0] = api.ENTRY.sub(expand, source[0])


def link_short_name(app, env, node, text):
    """Link a name such as `Handle.result` from any module, if only one thing has that name."""
    if node.get("refdomain") != "py":
        return None
    domain, target = env.get_domain("py"), node["reftarget"]
    names = [name for name in domain.objects if name.endswith(f".{target}")]
    if len(names) != 1 or (target.islower() and "." not in target):
        return None
    return domain.resolve_xref(env, node["refdoc"], app.builder, "obj", names[0], node, text)


def setup(app):
    app.connect("source-read", expand_page)
    app.connect("missing-reference", link_short_name)
