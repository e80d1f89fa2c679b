"""The code in the README and the docs must run and print what they show, and links must lead on.

The Python blocks of a page run in order, in one namespace. Two marks are understood:

- A comment such as `<!-- needs: torch -->`, on the line before a block, limits it to one backend.
  With `<!-- needs: download -->` or `<!-- needs: torch download -->`, it runs only with
  `--download`, in the environment of the benchmarks.
- The line "It prints:" and a `text` block, directly after a block, give its whole output, without
  Keras's progress bars. Numbers must be right to the digits shown, and all else exactly.
"""

import contextlib
import decimal
import io
import re
from typing import NamedTuple

import keras
import pytest
from support.helpers import BACKEND, ROOT

pytestmark = pytest.mark.example

OUTPUT_MARK = "It prints:"
CODE_BLOCK = re.compile(
    r"(?:<!-- needs: (?P<needs>[^>]*) -->\n)?"
    r"```python\n(?P<code>.*?)```"
    rf"(?:\n+{OUTPUT_MARK}\n+```text\n(?P<output>.*?)```)?",
    re.DOTALL,
)
KNOWN_NEEDS = {"jax", "tensorflow", "torch", "download"}
ANY_FENCED_BLOCK = re.compile(r"```.*?```", re.DOTALL)
# This skips links to the web.
LINK = re.compile(r"\]\((?!http)(?P<file>[^)#]*)(?:#(?P<anchor>[^)]*))?\)")
HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)

NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?")
# Backends and processors round float32 differently, which can change a sixth digit.
ROUNDING_RTOL = 2e-5


class CodeBlock(NamedTuple):
    code: str
    needs: set[str]
    output: str | None


def code_blocks(page):
    blocks = []
    for match in CODE_BLOCK.finditer(page.read_text(encoding="utf-8")):
        needs = match["needs"] or ""
        blocks.append(CodeBlock(match["code"], needs=set(needs.split()), output=match["output"]))
    return blocks


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def is_same_number(printed, shown):
    printed = decimal.Decimal(printed.replace(",", ""))
    shown = decimal.Decimal(shown.replace(",", ""))
    last_digit = shown.as_tuple().exponent
    both_are_counts = last_digit == 0 and printed.as_tuple().exponent == 0
    if both_are_counts:
        return printed == shown
    tolerance = 10.0**last_digit / 2 + ROUNDING_RTOL * abs(float(shown))
    return abs(float(printed - shown)) <= tolerance


def lines_without_numbers(output):
    return [line.rstrip() for line in NUMBER.sub("#", output).strip().splitlines()]


def is_same_output(printed, shown):
    if lines_without_numbers(printed) != lines_without_numbers(shown):
        return False
    pairs = zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True)
    return all(is_same_number(*pair) for pair in pairs)


def anchors(page):
    """Return the anchors that GitHub gives the headings of a page."""
    prose = ANY_FENCED_BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = HEADING.findall(prose)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def no_progress_bars():
    """Send Keras's progress bars to its log, because their times differ from run to run."""
    was_interactive = keras.config.is_interactive_logging_enabled()
    keras.config.disable_interactive_logging()
    yield
    if was_interactive:
        keras.config.enable_interactive_logging()


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if code_blocks(page)]


# Keras 3.15, which the blocks that download need, warns of this whenever a model is quantized.
@pytest.mark.filterwarnings("ignore:Layer InputLayer does not have a `quantize` method")
@pytest.mark.usefixtures("no_progress_bars")
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=page_id)
def test_the_code_of_a_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, request):
    # The blocks write files and draw plots.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    available = {BACKEND}
    if request.config.option.download:
        available.add("download")
    namespace = {}
    wrong_outputs = []

    for block in code_blocks(page):
        # A block that cannot run here must still be valid Python.
        program = compile(block.code, filename=page, mode="exec")
        if not block.needs.issubset(available):
            continue
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            exec(program, namespace)
        printed = stdout.getvalue()
        if block.output is not None and not is_same_output(printed, block.output):
            wrong_outputs.append(f"The page shows:\n{block.output}\nThe code prints:\n{printed}")

    if wrong_outputs:
        pytest.fail("\n".join(wrong_outputs), pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_no_block_escapes_its_check_through_a_mistyped_mark(page):
    text = page.read_text(encoding="utf-8")
    blocks = code_blocks(page)

    assert text.count(OUTPUT_MARK) == sum(block.output is not None for block in blocks)
    assert text.count("<!-- needs") == sum(bool(block.needs) for block in blocks)
    assert all(block.needs <= KNOWN_NEEDS for block in blocks)


@pytest.mark.parametrize(
    ("printed", "shown", "is_same"),
    [
        ("perplexity 12.3456", "perplexity 12.35", True),
        ("perplexity 255.999", "perplexity 256", True),
        ("perplexity 12.3456", "perplexity 12.34", False),
        ("287,363 tokens", "287,364 tokens", False),
        ("difference -0.5", "difference 0.5", False),
        ("the first is better", "the second is better", False),
        ("one line\nand another", "one line", False),
    ],
)
def test_output_must_be_right_to_the_digits_shown(printed, shown, is_same):
    assert is_same_output(printed, shown) == is_same


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_links_of_a_page_lead_to_files_and_headings_that_exist(page):
    prose = ANY_FENCED_BLOCK.sub("", page.read_text(encoding="utf-8"))
    broken = []

    for link in LINK.finditer(prose):
        target = page.parent / link["file"] if link["file"] else page
        if not target.exists() or (link["anchor"] and link["anchor"] not in anchors(target)):
            broken.append(link.group())

    assert broken == []
