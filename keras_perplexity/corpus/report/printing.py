"""The table that `print(report)` shows. Printing never raises, however little was scored."""

from typing import TYPE_CHECKING

from keras_perplexity.corpus.report.clusters import has_several_documents
from keras_perplexity.corpus.report.columns import (
    document_count,
    has_reference,
    has_text,
    sum_by_document,
)
from keras_perplexity.corpus.report.figures import describe_lost_text
from keras_perplexity.corpus.report.protocol import Protocol

if TYPE_CHECKING:
    from keras_perplexity.corpus.report.report import Report

# This follows an interval that rests on a single document.
ONE_TEXT_ONLY = ", for this one text only"

_LABEL_WIDTH = 20


def format_report(report: Report) -> str:
    """Return a line for each figure that the report has."""
    rows = _perplexity_rows(report)
    if has_reference(report.columns):
        rows |= _reference_rows(report)
    rows["bits per token"] = f"{report.bits_per_token:.6g}"
    if report.complete and has_text(report.columns):
        rows |= _text_rows(report)
    rows["total nats"] = f"{report.nll:,.2f}"
    rows["scored tokens"] = f"{report.tokens:,}"
    rows["documents"] = f"{document_count(report.columns):,}"
    rows["protocol"] = _format_protocol(report.protocol)
    return format_table(rows)


def format_table(rows: dict[str, str]) -> str:
    """Return a line for each label and its value, with the values in one column."""
    return "\n".join(label.ljust(_LABEL_WIDTH) + value for label, value in rows.items())


def _perplexity_rows(report: Report) -> dict[str, str]:
    rows = {"perplexity": f"{report.perplexity:.6g}"}
    interval = _format_interval(report, of="perplexity", digits=6)
    if interval is not None:
        if not has_several_documents(sum_by_document(report.columns, "tokens")):
            interval += ONE_TEXT_ONLY
        rows["95% interval"] = interval
    return rows


def _reference_rows(report: Report) -> dict[str, str]:
    divergence = f"{report.kl_divergence:.4g} nats per token"
    interval = _format_interval(report, of="kl_divergence", digits=4)
    if interval is not None:
        divergence += f" (95% interval {interval})"
    return {
        "reference": f"perplexity {report.reference.perplexity:.6g}",
        "KL divergence": divergence,
        "same top token": f"{report.top_token_agreement:.2%}",
    }


def _text_rows(report: Report) -> dict[str, str]:
    rows = {
        "word perplexity": f"{report.word_perplexity:.6g}",
        "bits per word": f"{report.bits_per_word:.6g}",
    }
    loss = describe_lost_text(report)
    if loss is None:
        rows["bits per character"] = f"{report.bits_per_character:.6g}"
        rows["bits per byte"] = f"{report.bits_per_byte:.6g}"
    else:
        rows["bits per byte"] = f"none, as {loss}"
    return rows


def _format_interval(report: Report, *, of: str, digits: int) -> str | None:
    """Return the 95% interval of a figure, or None if there are too few windows for one."""
    try:
        low, high = report.interval(of=of)
    except ValueError:
        return None
    return f"{low:.{digits}g} to {high:.{digits}g}"


def _format_protocol(protocol: Protocol) -> str:
    parts = [f"context {protocol.context_length}", f"stride {protocol.stride}"]
    if protocol.bos_token_id is None:
        parts.append("no BOS")
    elif protocol.repeat_bos:
        parts.append(f"BOS {protocol.bos_token_id} before every window")
    else:
        parts.append(f"BOS {protocol.bos_token_id} before each document")
    if protocol.full_last_window:
        parts.append("full last window")
    if protocol.prompted:
        parts.append("after prompts")
    return ", ".join(parts)
