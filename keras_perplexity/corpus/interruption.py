"""What an exception that ends a run carries, so that the work done so far is not lost."""

from typing import Any

from keras_perplexity.corpus.ledger import Ledger


def attach_partial_report(error: Any, ledger: Ledger | None) -> None:
    """Give the exception a report of the documents that are done, and say how to resume."""
    if ledger is None:
        error.partial_report = None
        return
    error.partial_report = ledger.report()
    if error.partial_report is not None:
        done = ledger.documents_done
        error.add_note(
            f"The first {done} documents are in this exception's `partial_report`. To go on, "
            f"evaluate `itertools.islice(documents, {done}, None)`, and any prompts likewise, "
            "and pass that report to `partial_report.merge`."
        )
