"""From hidden states to losses, without building the logits.

    routes          the way in: the table of which function serves which input
    contract        the records that those functions take and return
    logit_factors   the fields of `LazyLogits`
    operands        checks the arrays of a `LazyLogits`, and builds its logits where that pays
    tile_forward    the losses, a tile of logits at a time
    tile_backward   the gradients of the output layer
    tile_sizes      how large a tile is
    tile_rows       cuts the scored rows into blocks
    tile_classes    cuts the vocabulary into tiles
    tile_autodiff   joins the two passes into one differentiable function
    torch_operator  lets `torch.compile` call both passes
    adapters/       the matrix primitives and the gradient wiring of each framework
    output_layers   which Keras layers are a plain matmul, and their weights
    split           finds the output layer of a Keras model
    refusals        why a model cannot be split, and the way round

A tile is the logits of one block of rows for one range of classes.
"""
