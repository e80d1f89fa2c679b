"""From hidden states to losses, with the logits of only one block of rows in memory at a time.

    routes           the way in: the table of which function serves which input
    contract         the records that those functions take and return
    logit_factors    the fields of `LazyLogits`
    overwriting      notices when its weights have changed since it was made
    operands         checks the arrays of a `LazyLogits`, and builds its logits where that pays
    gradients        makes the pass differentiable
    block_pass       the pass: a loop over blocks, with three matmuls for each
    block_rows       cuts the scored rows into blocks
    block_sizes      how many rows a block has
    softmax_kernels  turns a block's logits into its losses and their gradient, on torch and NumPy
    softmax_formula  the same step on JAX and TensorFlow
    jax_sharding     runs the pass on each device's own shard
    tensorflow_xla   has XLA compile the pass
    torch_operator   lets `torch.compile` call the pass
    adapters/        the matrix primitives and the gradient wiring of each framework
    output_layers    which Keras layers are a plain matmul, and their weights
    split            finds the output layer of a Keras model
    refusals         why a model cannot be split, and the way round

A row is one token: its hidden state, and its logits over the whole vocabulary.
"""
