"""`help()` is enough: all that is public has a docstring, with an example that runs.

An example may use the names of `keras_perplexity.__all__`, and must import all others. That of a
method or property goes on from its class's example, so it may use the variables of that too.

A method that overrides one of Keras's needs no example, because Keras documents how to call it.
"""

import doctest
import inspect

import pytest

import keras_perplexity
from keras_perplexity.corpus.report.figures import DocumentFigures
from keras_perplexity.corpus.report.protocol import Protocol

pytestmark = pytest.mark.example

EXPORTED = {name: getattr(keras_perplexity, name) for name in keras_perplexity.__all__}
# A report hands out objects of these classes, though nobody needs to import them.
PUBLIC = EXPORTED | {"DocumentFigures": DocumentFigures, "Protocol": Protocol}
# Users call these through an operator.
PUBLIC_SPECIAL_METHODS = {"__getitem__"}


def is_ours(cls):
    return cls.__module__.startswith("keras_perplexity.")


def our_members(public):
    """Return the public methods and properties that our code gives a class, by name."""
    if not inspect.isclass(public):
        return {}
    names = {name for base in public.__mro__ if is_ours(base) for name in vars(base)}
    # The class's own docstring describes its fields.
    fields = getattr(public, "_fields", ())
    members = {}
    for name in sorted(names.difference(fields)):
        if name.startswith("_") and name not in PUBLIC_SPECIAL_METHODS:
            continue
        member = getattr(public, name)
        if inspect.isroutine(member) or inspect.isdatadescriptor(member):
            members[name] = member
    return members


def overrides_keras(cls, name):
    return any(hasattr(base, name) for base in cls.__mro__ if not is_ours(base))


def read_example(documented, name, namespace):
    parser = doctest.DocTestParser()
    return parser.get_doctest(documented.__doc__ or "", namespace, name, filename=None, lineno=0)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_and_each_of_its_members_has_an_example(name):
    public = PUBLIC[name]
    documented = {name: public}
    for member_name, member in our_members(public).items():
        if not overrides_keras(public, member_name):
            documented[member_name] = member

    lacking = [key for key, x in documented.items() if not read_example(x, key, {}).examples]

    assert lacking == []


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_print_what_they_show(name, tmp_path, monkeypatch):
    # The examples write files and draw plots.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    public = PUBLIC[name]

    first_example = read_example(public, name, EXPORTED)
    runner.run(first_example, clear_globs=False)
    for member_name, member in our_members(public).items():
        runner.run(read_example(member, f"{name}.{member_name}", first_example.globs))

    assert runner.failures == 0
