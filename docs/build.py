"""Run every code block in the manual, and rewrite the outputs, the pictures and the API reference.

With a page's path, print that page as it should be, and draw its pictures in the current directory.
"""

import contextlib
import inspect
import io
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import matplotlib

import jaxlogloss
import jaxlogloss.plot

DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]

# A Python block with the text that it prints, a console block with one command and its output, or
# a command alone. The last is for output that depends on rounding, such as counts of chaotic runs.
BLOCK = re.compile(
    r"```python\n(?P<code>.*?)```\n(\n```text\n.*?```\n)?"
    r"|```(?:console\n(?P<prompt>\$ )|sh\n)(?P<line>jaxlogloss .*?)\n.*?```\n",
    re.DOTALL,
)


def refresh_outputs(page):
    namespace = {}

    def run_block(block):
        if line := block["line"]:
            printed = subprocess.check_output([sys.executable, "-m", *shlex.split(line)], text=True)
            return f"```console\n$ {line}\n{printed}```\n" if block["prompt"] else block[0]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(block["code"], namespace)
        printed = output.getvalue()
        return f"```python\n{block['code']}```\n" + (printed and f"\n```text\n{printed}```\n")

    return BLOCK.sub(run_block, page.read_text())


def build_api_reference():
    entries = [
        format_entry(prefix + name, getattr(module, name))
        for prefix, module in [("", jaxlogloss), ("plot.", jaxlogloss.plot)]
        for name in module.__all__
    ]
    preface = (
        "# API reference\n\n"
        "`python docs/build.py` writes this page from the docstrings. The `plot` functions need\n"
        "the `plot` extra, and `from jaxlogloss import plot`.\n"
    )
    return "\n".join([preface, *entries])


def format_entry(name, member):
    """Results, states and enumerations are read and never called, so they show no signature."""
    is_loss = inspect.isclass(member) and "__call__" in vars(member)
    paragraphs = [f"## `{name}`"]
    if is_loss or not inspect.isclass(member):
        paragraphs.append(f"`{name}{get_signature(member)}`")
    paragraphs += map(format_markdown, inspect.getdoc(member).split("\n\n"))
    for key, value in vars(member).items():
        if is_loss and isinstance(value, classmethod | property):
            part = getattr(member, key)
            paragraphs.append(f"`{name}.{key}{get_signature(part)}`: {inspect.getdoc(part)}")
    return "\n\n".join(paragraphs) + "\n"


def get_signature(function):
    if not callable(function):
        return ""
    parameters = inspect.signature(function).parameters.values()
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r"<function (\w+) at \w+>", r"optax.\1", str(signature))


def format_markdown(paragraph):
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if paragraph.startswith(("Args:", "Attributes:")):
        items = textwrap.dedent(paragraph.split("\n", 1)[1])
        return re.sub(r"^(\w+):", r"- `\1`:", items, flags=re.MULTILINE)
    return paragraph


def main():
    if len(sys.argv) > 1:
        matplotlib.use("agg")
        page = Path(sys.argv[1])
        print(build_api_reference() if page.name == "api.md" else refresh_outputs(page), end="")
        return
    for page in PAGES:
        # A process for each page, since a page may switch float64 on.
        command = [sys.executable, __file__, page]
        page.write_bytes(subprocess.check_output(command, cwd=DOCS / "images"))


if __name__ == "__main__":
    main()
