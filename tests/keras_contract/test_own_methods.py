"""`FusedHead` runs a model's overridden methods on a view of it, which leans on Keras's classes."""

import keras
import pytest
from support.helpers import language_model

from keras_perplexity._keras import own_methods

pytestmark = pytest.mark.keras


class Doubling(keras.Model):
    def predict(self, x):
        self.last_input = x
        return super().predict(2 * x)


@pytest.fixture
def model():
    plain = language_model()
    return Doubling(plain.input, plain.output)


def test_the_replacement_gets_what_the_override_passes_to_keras(model):
    predict = own_methods.with_super_replaced(lambda x: f"got {x}", model, "predict")

    assert predict(3) == "got 6"


def test_what_the_override_sets_is_set_on_the_model_which_keeps_its_class(model):
    own_methods.with_super_replaced(str, model, "predict")(3)

    assert model.last_input == 3
    assert type(model) is Doubling


@pytest.mark.parametrize("name", ["compile", "fit", "evaluate", "train_step", "compute_loss"])
def test_the_classes_of_keras_override_none_of_these_methods(name):
    assert not own_methods.is_overridden(language_model(), name)
    assert not own_methods.is_overridden(keras.Sequential(), name)
