"""Judges what `evaluate_corpus` makes of a model, in each scenario and then as a whole."""

import enum
import importlib
import textwrap
from typing import NamedTuple

import numpy as np

from sweep.corpora import expected_losses
from sweep.flaws import find_flaw
from sweep.scenarios import SCENARIOS
from sweep.tolerances import excess_error

MAX_ERROR_CHARACTERS = 170


class Outcome(enum.Enum):
    """What became of a model. It gets the first of these that any of its scenarios has."""

    WRONG = "WRONG"
    FALSELY_REFUSED = "FALSELY REFUSED"
    RIGHTLY_REFUSED = "rightly refused"
    RIGHT = "right"
    # This comes last, so a model that runs in only one dtype is judged by that one.
    CANNOT_RUN = "cannot be built tiny or run alone"


FAILURES = (Outcome.WRONG, Outcome.FALSELY_REFUSED)


class Verdict(NamedTuple):
    """An outcome, and what there is to say about it."""

    outcome: Outcome
    reason: str = ""


def judge_model(library, name, dtypes=("float32", "bfloat16")):
    """Return the verdict on a model of "transformers" or "keras_hub", over all its scenarios."""
    # Only the library that is asked for needs to be installed.
    builder = importlib.import_module(f"sweep.{library}_models")
    try:
        models = {"float32": builder.build(name, "float32")}
        # In bfloat16, rounding would hide a small flaw, or pass for one.
        flaw = find_flaw(models["float32"])
    except Exception as error:
        return Verdict(Outcome.CANNOT_RUN, _describe(error))

    verdicts = {}
    for dtype in dtypes:
        try:
            tiny = models.get(dtype) or builder.build(name, dtype)
        except Exception as error:
            verdicts[dtype] = Verdict(Outcome.CANNOT_RUN, _describe(error))
            continue
        for scenario in SCENARIOS[library]:
            if dtype in scenario.tolerances:
                label = f"{scenario.name}/{dtype}"
                verdicts[label] = judge_scenario(tiny, scenario, dtype, flaw=flaw)
    return _combine(verdicts)


def judge_scenario(tiny, scenario, dtype, flaw=None):
    """Return the verdict on one call. `flaw` is what `find_flaw` says of the model."""
    if tiny.has_encoder:
        return _judge_flawed_model(tiny, scenario, "it has an encoder")
    try:
        expected = expected_losses(tiny, scenario.corpus)
    except Exception as error:
        return Verdict(Outcome.CANNOT_RUN, f"it does not run alone: {_describe(error)}")
    if flaw is not None:
        return _judge_flawed_model(tiny, scenario, flaw)

    try:
        report = scenario.evaluate(tiny.model)
    except Exception as error:
        if scenario.may_be_refused and isinstance(error, ValueError):
            return Verdict(Outcome.RIGHT, "refused, as it may be")
        return Verdict(Outcome.FALSELY_REFUSED, _describe(error))

    losses = [document.token_nll for document in report.documents]
    counts = [len(document_losses) for document_losses in losses]
    expected_counts = [len(document_losses) for document_losses in expected]
    if counts != expected_counts:
        return Verdict(Outcome.WRONG, f"it scores {counts} tokens, not {expected_counts}")
    tolerance = scenario.tolerances[dtype]
    excess = excess_error(np.concatenate(losses), np.concatenate(expected), tolerance)
    if excess is not None:
        return Verdict(Outcome.WRONG, excess)
    return Verdict(Outcome.RIGHT)


def _judge_flawed_model(tiny, scenario, flaw):
    try:
        scenario.evaluate(tiny.model)
    except ValueError:
        return Verdict(Outcome.RIGHTLY_REFUSED, flaw)
    except Exception as error:
        return Verdict(Outcome.FALSELY_REFUSED, f"{flaw}, but it fails with {_describe(error)}")
    return Verdict(Outcome.WRONG, f"it gets a figure, although {flaw}")


def _combine(verdicts):
    """Return the outcome that prevails, with each reason once, after the scenarios that gave it."""
    outcomes = {verdict.outcome for verdict in verdicts.values()}
    prevailing = next(outcome for outcome in Outcome if outcome in outcomes)
    labels_by_reason = {}
    for label, verdict in verdicts.items():
        if verdict.reason:
            labels_by_reason.setdefault(verdict.reason, []).append(label)
    reasons = []
    for reason, labels in labels_by_reason.items():
        reasons.append(f"[{', '.join(labels)}] {reason}")
    return Verdict(prevailing, "; ".join(reasons))


def _describe(error):
    """Return an error as one short line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", MAX_ERROR_CHARACTERS)
