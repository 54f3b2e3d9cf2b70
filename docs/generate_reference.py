"""Writes docs/reference from the docstrings: `python -m docs.generate_reference`.

Signatures are read from the source and flags from the parsers, so the pages are the same under
every version of Python and Typer.
"""

import ast
import importlib
import inspect
import itertools
import pkgutil
import re
import sys
import textwrap
from functools import cache
from pathlib import Path

from typer.main import get_command

from accelerator_server import command as server
from delegate.cli import commands
from docs.reference_pages import PAGES, PUBLIC_MODULES

FOLDER = Path(__file__).with_name("reference")
_PUBLIC_LISTING = FOLDER.parents[1] / "tests" / "integration" / "samples" / "public.txt"
_NOTICE = "<!-- Generated from the source by `make generated`. Do not edit. -->"
_LONGEST_SIGNATURE = 100


def pages():
    """The text of each page, by its file's name."""
    texts = {name: _topic_page(page) for name, page in PAGES.items()}
    return texts | {"commands.md": _commands_page(), "python.md": _python_page()}


def _page(title, introduction, blocks):
    return "\n\n".join(filter(None, [f"# {title}", _NOTICE, introduction, *blocks])) + "\n"


def _topic_page(page):
    blocks = []
    for heading, name in page.sections.items():
        try:
            subject = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise LookupError(f"docs/reference_pages.py names {name}, which is gone") from error
        blocks += [f"## {heading}", _prose(subject.__doc__)]
        if inspect.isclass(subject):
            blocks.append("\n".join(_attributes(_definition(subject)).values()))
    return _page(page.title, page.introduction, blocks)


def _prose(docstring):
    """A docstring as Markdown. A section such as "Args:" becomes a list."""

    def as_list(section):
        entries = re.split(r"\n(?=\S)", textwrap.dedent(section[2]).strip())
        lines = [_one_line(entry) for entry in entries]
        items = [re.sub(r"^([\w*, ]+): ", r"`\1`: ", line) for line in lines]
        return f"{section[1]}:\n\n" + "".join(f"- {item}\n" for item in items)

    text = inspect.cleandoc(docstring or "")
    sections = r"(?m)^(Args|Attributes|Returns|Raises):\n((?: +.+\n?)+)"
    return re.sub(sections, as_list, text).strip()


def _one_line(text):
    return " ".join((text or "").split())


# The page of commands


def _commands_page():
    top = get_command(commands.build_app())
    parsers = {"delegate": top}
    parsers |= {f"delegate {name}": command for name, command in top.commands.items()}
    parsers["accelerator-server"] = get_command(server.app)
    blocks = []
    for words, command in parsers.items():
        shown = [each for each in command.params if not getattr(each, "hidden", False)]
        context = command.make_context(words, [], resilient_parsing=True)
        rows = ["| Argument | Default | Meaning |", "|---|---|---|"]
        rows += (_flag_row(parameter, context) for parameter in shown)
        blocks += [f"## {words}", _help_text(command.help), "\n".join(rows)]
        blocks.append(_help_text(command.epilog))
    introduction = "Each section has a command's `--help`. `...` marks a flag that may be repeated."
    return _page("Commands", introduction, blocks)


def _help_text(text):
    """A paragraph that starts with a backspace is one that `--help` does not wrap."""
    paragraphs = inspect.cleandoc(text or "").split("\n\n")
    return "\n\n".join(
        f"```text{paragraph[1:]}\n```" if paragraph.startswith("\b") else paragraph
        for paragraph in paragraphs
    )


def _flag_row(parameter, context):
    if parameter.param_type_name == "argument":
        usage = parameter.metavar or parameter.name.upper()
    else:
        usage = ", ".join([*parameter.opts, *parameter.secondary_opts])
        if not parameter.is_flag:
            usage += f" {parameter.metavar or 'VALUE'}".replace("|", "/")
    meaning = _one_line(getattr(parameter, "help", ""))
    if choices := _choices(parameter, context):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    if parameter.multiple:
        usage += " ..."
    default = ""
    if parameter.required:
        default = "required"
    elif type(parameter.default) in (int, float, str) and parameter.default != "":
        default = f"`{parameter.default}`"
    meaning = meaning.strip().replace("|", "\\|")
    return f"| `{usage}` | {default} | {meaning} |"


def _choices(parameter, context):
    """Typer's versions keep them in different places, but all show them in the usage."""
    usage, _ = parameter.get_help_record(context) or ("", "")
    choices = re.search(r"[a-z]\w*(\|\w+)+", usage)
    return choices[0].split("|") if choices else []


# The page of Python names


def _python_page():
    listed = {line.partition("(")[0] for line in _PUBLIC_LISTING.read_text().splitlines()}
    blocks = []
    for module_name in PUBLIC_MODULES:
        module = importlib.import_module(module_name)
        blocks += [f"## {module_name}", _prose(module.__doc__)]
        for name in module.__all__:
            path = f"{module_name}.{name}"
            blocks += [f"### {path}", *_export(path, getattr(module, name), listed)]
    return _page("Python", "These are all the public names.", blocks)


def _export(path, value, listed):
    name = path.rpartition(".")[2]
    if inspect.ismodule(value):
        return [_prose(value.__doc__)]
    if not _is_ours(value):
        return [_variable_docstring(path)]
    definition = _definition(value)
    if isinstance(definition, ast.FunctionDef):
        return [_code(_signature(name, definition)), _prose(ast.get_docstring(definition))]
    return _class(path, value, listed)


def _class(path, cls, listed):
    """Its docstring, its constructor, and the members that are listed as public."""
    name = cls.__name__
    attributes, methods = {}, {}
    for owner in filter(_is_ours, reversed(cls.__mro__)):
        body = _definition(owner).body
        attributes |= _attributes(_definition(owner))
        methods |= {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    blocks = []
    if constructor := methods.get("__init__"):
        blocks += [_code(_signature(name, constructor)), _prose(ast.get_docstring(constructor))]
    blocks.append(_prose(ast.get_docstring(_definition(cls))))
    if issubclass(cls, BaseException):
        blocks.append(f"A kind of `{cls.__base__.__name__}`.")
    public = {line.partition(" = ")[0] for line in listed if line.startswith(f"{path}.")}
    items = [item for member, item in attributes.items() if f"{path}.{member}" in public]
    undeclared = {line.rpartition(".")[2] for line in public} - attributes.keys() - methods.keys()
    items += (f"- `{member}`" for member in sorted(undeclared))
    blocks.append("\n".join(items))
    for member, method in methods.items():
        if f"{path}.{member}" in public and member not in attributes and member != "__enter__":
            blocks.append(_code(_signature(f"{name}.{member}", method)))
            blocks.append(_prose(ast.get_docstring(method)))
    return blocks


def _attributes(definition):
    """A list item for each field and property of a class, by name."""
    items = {}
    for name, statement, docstring in _assignments(definition.body):
        items[name] = f"- `{ast.unparse(statement)}` {_one_line(docstring)}".rstrip()
    for node in definition.body:
        decorators = map(ast.unparse, getattr(node, "decorator_list", ()))
        if any(decorator.endswith("property") for decorator in decorators):
            docstring = _one_line(ast.get_docstring(node))
            items[node.name] = f"- `{node.name}: {ast.unparse(node.returns)}` {docstring}".rstrip()
    return items


def _assignments(body):
    """The name, statement and docstring of each public variable that is set in these statements."""
    for statement, following in itertools.pairwise([*body, None]):
        match statement:
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                if not name.startswith("_"):
                    yield name, statement, _string_in(following)


def _string_in(statement):
    match statement:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return text
    return ""


def _variable_docstring(path):
    """A variable does not know its module, so this follows the import that exports it."""
    module_name, _, name = path.rpartition(".")
    tree = _syntax_tree(module_name)
    for assigned, _, docstring in _assignments(tree.body):
        if assigned == name:
            return _prose(docstring)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and any(each.name == name for each in node.names):
            return _variable_docstring(f"{node.module}.{name}")
    return ""


def _signature(name, function):
    """On one line if it fits, and otherwise with a line for each parameter."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = [
        _parameter(argument, default)
        for argument, default in zip(positional, defaults, strict=True)
        if argument.arg not in ("self", "cls")
    ]
    if arguments.vararg:
        parameters.append(f"*{ast.unparse(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters += map(_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append(f"**{ast.unparse(arguments.kwarg)}")
    returns = ""
    if function.returns and function.name != "__init__":
        returns = f" -> {ast.unparse(function.returns)}"
    one_line = f"{name}({', '.join(parameters)}){returns}"
    if len(one_line) <= _LONGEST_SIGNATURE:
        return one_line
    return "\n".join([f"{name}(", *(f"    {each}," for each in parameters), f"){returns}"])


def _parameter(argument, default):
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


def _code(text):
    return f"```text\n{text}\n```"


def _is_ours(value):
    is_defined = inspect.isclass(value) or inspect.isfunction(value)
    return is_defined and value.__module__.startswith(PUBLIC_MODULES)


def _definition(value):
    """The statement that defines a class or function. After overloads, that is the last one."""
    body = _syntax_tree(value.__module__).body
    return [node for node in body if getattr(node, "name", None) == value.__name__][-1]


@cache
def _syntax_tree(module_name):
    importlib.import_module(module_name)
    return ast.parse(inspect.getsource(sys.modules[module_name]))


if __name__ == "__main__":
    for file_name, text in pages().items():
        (FOLDER / file_name).write_text(text, encoding="utf-8")
