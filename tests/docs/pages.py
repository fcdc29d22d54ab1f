"""Extracts the code blocks of a Markdown page and, as a script, runs them in order.

A block with `title="PATH"` is written to that file. Otherwise a `python` block is executed, a `sh`
block is run by bash, and a `gin` block is parsed. `<!-- test: parse -->` before a block that needs
a download, a cloud service or a long training run limits its test to parsing.
"""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

_BLOCK_PATTERN = re.compile(
    r'^(?P<marker><!-- test: parse -->\n)?```(?P<language>\w*)(?: title="(?P<path>.+?)")?\n'
    r"(?P<text>.*?)^```",
    re.MULTILINE | re.DOTALL,
)


@dataclasses.dataclass
class CodeBlock:
    language: str
    text: str
    path: str | None
    is_runnable: bool


def read_code_blocks(page):
    return [
        CodeBlock(match["language"], match["text"], match["path"], not match["marker"])
        for match in _BLOCK_PATTERN.finditer(page.read_text())
    ]


def parse_gin_block(text):
    """Raises for an unknown configurable or parameter. The bindings do not stay in effect."""
    from t2r.cli.config import Config

    import gin  # isort: skip

    Config(["reach.gin"], [text], None)
    gin.clear_config()


def run_page(page):
    """Runs the blocks in the current directory, with the Python blocks in one namespace."""
    sys.path.insert(0, os.getcwd())
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    namespace = {"__name__": page.stem.replace("-", "_")}
    for block in read_code_blocks(page):
        if not block.is_runnable:
            continue
        if block.path:
            Path(block.path).parent.mkdir(exist_ok=True)
            Path(block.path).write_text(block.text)
        elif block.language == "python":
            exec(block.text, namespace)
        elif block.language == "sh":
            subprocess.run(["bash", "-e", "-c", block.text], check=True)
        elif block.language == "gin":
            parse_gin_block(block.text)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
