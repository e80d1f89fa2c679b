"""The examples that download a pretrained model must run, and give sensible figures.

`test_install.py` runs the quickstart, and the distributed tests run the sharded corpus.
"""

import re

import pytest
from support.helpers import ROOT, only, python

pytestmark = [pytest.mark.example, pytest.mark.download]

# A small pretrained model needs about one bit for each byte of English.
MIN_BITS_PER_BYTE = 0.5
MAX_BITS_PER_BYTE = 1.5
# The example prints four decimals of a perplexity that is at least 1.
PRINTED_RTOL = 1e-4


def printed_figure(label, output):
    """Return the number that follows `label` in an example's output."""
    match = re.search(rf"{label} +(\S+)", output)
    assert match, output
    return float(match.group(1))


@only("torch")
def test_the_score_file_example_scores_english_and_draws_a_plot(tmp_path):
    plot = tmp_path / "plot.png"

    output = python("examples/score_file.py", "LICENSE", "--plot", plot)

    assert MIN_BITS_PER_BYTE < printed_figure("bits per byte", output) < MAX_BITS_PER_BYTE
    assert plot.stat().st_size > 0


@pytest.mark.hub
@pytest.mark.needs("grain")
def test_the_lora_example_trains_on_text_and_leaves_a_checkpoint_for_the_plain_model(tmp_path):
    output = python(ROOT / "examples" / "fine_tune_lora.py", cwd=tmp_path)

    before = printed_figure("Before: perplexity", output)
    after = printed_figure("After: perplexity", output)
    plain = printed_figure("The plain model: perplexity", output)
    assert after < before
    assert after == pytest.approx(plain, rel=PRINTED_RTOL)
    assert "Answer: day 5 of" in output
