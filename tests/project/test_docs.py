"""The code in the README, the docs and the docstrings must run, and their links must lead on.

The blocks of a page run in order, in one namespace. A comment `<!-- needs: jax -->` limits
the next block to one backend. Blocks that need `download` run only with `--download`, in
the environment of the benchmarks.
"""

import doctest
import importlib
import re
from typing import NamedTuple

import pytest
from support.helpers import BACKEND, ROOT

pytestmark = pytest.mark.example

CODE_BLOCK = re.compile(
    r"(?:<!-- needs: (?P<needs>[^>]*) -->\n)?```python\n(?P<code>.*?)```", re.DOTALL
)
# This captures the file of a Markdown link, without its anchor. It skips links to the web.
LINKED_FILE = re.compile(r"\]\((?!http)([^)#]+)")
MODULES_WITH_EXAMPLES = [
    "functional",
    "losses",
    "metrics",
    "lazy_logits",
    "fused_head",
    "corpus.evaluation",
]


class CodeBlock(NamedTuple):
    code: str
    needs: set[str]


def code_blocks(page):
    blocks = []
    for match in CODE_BLOCK.finditer(page.read_text(encoding="utf-8")):
        needs = match["needs"] or ""
        blocks.append(CodeBlock(code=match["code"], needs=set(needs.split())))
    return blocks


def page_id(page):
    return page.relative_to(ROOT).as_posix()


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if code_blocks(page)]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=page_id)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch, request):
    # The blocks write files and draw plots.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    available = {BACKEND}
    if request.config.option.download:
        available.add("download")
    namespace = {}

    for block in code_blocks(page):
        # A block that cannot run here must still be valid Python.
        program = compile(block.code, filename=page, mode="exec")
        if block.needs.issubset(available):
            exec(program, namespace)


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_links_of_a_page_lead_to_files_that_exist(page):
    targets = LINKED_FILE.findall(page.read_text(encoding="utf-8"))

    missing = [target for target in targets if not (page.parent / target).exists()]

    assert missing == []


@pytest.mark.parametrize("module_name", MODULES_WITH_EXAMPLES)
def test_the_examples_in_docstrings_print_what_they_show(module_name):
    module = importlib.import_module(f"keras_perplexity.{module_name}")

    result = doctest.testmod(module)

    assert result.attempted > 0
    assert result.failed == 0
