"""A dozen unlike models from the sweep, whose command covers all that can be built tiny."""

import pytest
from support.helpers import only

pytestmark = [only("torch"), pytest.mark.needs("transformers")]

ATTENTION = ["gpt2", "llama", "gemma2", "granite", "opt", "bloom"]
EXPERTS = ["mixtral", "deepseek_v3"]
RECURRENT = ["mamba2", "rwkv", "jamba", "qwen3_next"]


@pytest.mark.parametrize("name", [*ATTENTION, *EXPERTS, *RECURRENT])
def test_each_token_gets_the_loss_of_the_models_own_logits(name):
    from sweep.verdicts import Outcome, judge_model

    verdict = judge_model("transformers", name, ["float32"])

    assert verdict.outcome is Outcome.RIGHT, verdict.reason
