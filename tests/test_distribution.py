"""Several devices and processes. Each case needs a fresh process to set them up."""

import socket

import pytest
from helpers import ROOT, only, python

pytestmark = pytest.mark.cpu
SCRIPTS = ROOT / "tests" / "distributed"


def torchrun(script, processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    options = "--nproc-per-node", processes, "--master-addr", "127.0.0.1", "--master-port", port
    return python("-m", "torch.distributed.run", *options, script, GLOO_SOCKET_IFNAME=loopback)


@only("tensorflow")
def test_mirrored_strategy():
    assert "passed" in python(SCRIPTS / "on_tensorflow.py")


@only("jax")
def test_data_and_model_parallel():
    assert "passed" in python(SCRIPTS / "on_jax.py", JAX_NUM_CPU_DEVICES="4")


@only("torch")
def test_two_ranks():
    assert torchrun(SCRIPTS / "on_torch.py", 2).count("passed") == 2


@pytest.mark.example
@only("torch")
def test_sharded_corpus_example_gives_the_report_of_one_process():
    one, two = (torchrun(ROOT / "examples" / "sharded_corpus.py", n) for n in (1, 2))
    assert one == two
    assert "bits per byte" in two
