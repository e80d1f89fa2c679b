"""The expensive step: one read of the logits, reduced to a few numbers for each row.

    cross_entropy   the way in: runs a kernel, turns its sums into losses, wires the gradient
    contract        the records that every kernel takes and returns
    routes          the tables of which kernel serves which input
    routing         the facts that the tables ask about, and how a route is chosen

Every other module is one way to compute. A kernel knows nothing of weights or state, and never
changes its inputs unless it is told to.
"""
