"""Runs the code in the README, the docs and the docstrings.

The blocks of a page run in order, in one namespace. A comment `<!-- needs: jax -->` limits
the next block to one backend. Blocks that need `download` run only with `--download`, in
the environment of the benchmarks.
"""

import doctest
import importlib
import re

import pytest
from support.helpers import BACKEND, ROOT, only, python

pytestmark = pytest.mark.example
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- needs: ([^>]*) -->\n)?```python\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=str)
def test_code_blocks(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    available = {BACKEND, "download"} if request.config.option.download else {BACKEND}
    namespace = {}
    for needs, code in BLOCK.findall(page.read_text("utf-8")):
        program = compile(code, page, "exec")
        if set(needs.split()) <= available:
            exec(program, namespace)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize(
    "name", ["functional", "losses", "metrics", "lazy_logits", "fused_head", "corpus.evaluation"]
)
def test_docstrings(name):
    result = doctest.testmod(importlib.import_module(f"keras_perplexity.{name}"))
    assert result.attempted
    assert not result.failed


@pytest.mark.download
@only("torch")
def test_score_file_example(tmp_path):
    output = python("examples/score_file.py", "LICENSE", "--plot", tmp_path / "plot.png")
    assert 0.5 < float(re.search(r"bits per byte +(\S+)", output)[1]) < 1.5
    assert (tmp_path / "plot.png").stat().st_size


@pytest.mark.download
@pytest.mark.hub
def test_lora_example():
    figures = re.findall(r"perplexity (\S+)", python("examples/fine_tune_lora.py"))
    before, after, plain = map(float, figures[-3:])
    assert before > after == pytest.approx(plain, rel=1e-4)
