"""What an exception that ends a run carries, so that the work done so far is not lost."""

from typing import Any

from keras_perplexity.corpus.ledger import Ledger
from keras_perplexity.corpus.text.corpora import Container
from keras_perplexity.corpus.text.reader import Reader


def attach_partial_report(error: Any, ledger: Ledger | None, reader: Reader | None) -> None:
    """Give the exception a report of the documents that are done, and say how to resume."""
    error.partial_report = None
    if ledger is None or reader is None:
        return
    error.partial_report = ledger.report()
    if error.partial_report is None:
        return

    note = f"The first {ledger.documents_done} documents are in this exception's `partial_report`."
    # A lone row is reported whole or not at all, so nothing is left of it.
    if reader.container is not Container.LONE_ROW:
        note += f" To go on, {_how_to_skip(reader.container, ledger.items_done)}"
        if reader.has_prompt_for_each:
            note += f" without the first {ledger.documents_done} prompts"
        note += ", and pass that report to `partial_report.merge`."
    error.add_note(note)


def _how_to_skip(container: Container, items_done: int) -> str:
    """Say how to evaluate the rest. An item, such as a packed row, may hold several documents."""
    if container is Container.COLUMNS:
        return f"evaluate `{{name: rows[{items_done}:] for name, rows in documents.items()}}`"
    advice = f"evaluate `itertools.islice(documents, {items_done}, None)`"
    if container is Container.OPEN_FILE:
        # `islice` hides that this is a file, so its line ends would not be turned into LF here.
        # Text mode does that.
        return f"open the file again in text mode, with the default `newline`, {advice}"
    return advice
