"""The expensive step: one file for each way to run over the scores. `_routes` chooses.

A kernel is `kernel(scores, labels, scored, from_logits, dtype)`. It leaves its inputs
unchanged, and returns three arrays of the labels' shape and of `dtype`, stacked:

    target   the label's own score
    shift    for logits, what was subtracted before `exp`
    total    for logits, `sum(exp(row - shift))`;
             for probabilities, `sum(row)`, or -inf if the row holds a negative value

Most kernels shift by the target, which needs no pass for the maximum. Only if a total then
passes `formula.OVERFLOW` is the row read again, with its maximum as the shift. Labels are
valid. Rows that are not `scored` may be skipped, and their results mean nothing.

A gradient is `gradient(scores, labels, scored, factors, from_logits)`. With `factors`
as `(of_label, shift, of_term)`, it is `of_term` times each term of the total, as
differentiated, plus `of_label` at the label.

`tiles` is the exception: it is given hidden states and weights, and no scores.
"""
