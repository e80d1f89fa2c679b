"""Every reliance on behaviour that Keras does not document.

    internals   reads Keras's scopes, marks and compiled metrics
    masks       reads and attaches Keras masks
    graph       reads the graph of a functional model
    patches     the only module that changes Keras

The tests in tests/keras_contract notice when a release of Keras changes one of these.
"""
