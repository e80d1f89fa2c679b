"""Several devices and processes. Each case needs a fresh process to set them up."""

import socket

import pytest
from support import oracle
from support.helpers import ROOT, assert_close, batch, framework, only, python, run, tensor

from keras_perplexity import token_nll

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


@only("torch")
@pytest.mark.parametrize("mode", ["eager", "compile"])
def test_dtensor_logits(mode):
    from torch.distributed import tensor as distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    labels, logits = batch()
    # torch's own stand-in for a group, which starts no threads. One rank holds the whole.
    framework.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh("cpu", (1,))
        sharded = distributed.distribute_tensor(tensor(logits), mesh, [distributed.Shard(2)])
        losses = run(mode, lambda y: token_nll(y, sharded, True), labels)
    finally:
        framework.distributed.destroy_process_group()
    assert_close(losses, oracle.nll(labels, logits))
