"""Every reliance on behaviour that Keras does not document.

    internals       reads Keras's scopes, marks, and what a model was compiled with
    masks           reads and attaches Keras masks
    graph           reads the graph of a functional model
    own_methods     runs a method that a model overrides, for another model
    pipeline        tells whether a KerasHub task has to preprocess its input
    weights_files   reads the layout of a weights file
    patches/        the only modules that change Keras
    bases           the base classes of our metrics and our loss, which apply the patches

The tests in tests/keras_contract notice when a release of Keras changes one of these.
"""
