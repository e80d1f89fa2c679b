"""A sweep of `evaluate_corpus` over every causal model of transformers and of KerasHub.

`run` is the command. `transformers_models` and `keras_hub_models` build the models tiny, `corpora`
holds the documents and the losses that they should get, `scenarios` lists the ways in which a
model is passed, and `verdicts` judges each of them. All of it needs the torch backend.
"""
