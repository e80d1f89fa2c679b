"""Several devices or processes must give the results of one.

Devices can be set up only as a process starts, so most tests here run a script `on_*.py`. Each of
its functions `check_*` is one scenario, and it prints "passed" once all of them hold.
"""

import socket

import pytest
from support import oracle
from support.helpers import ROOT, assert_close, batch, framework, only, python, run, tensor

from keras_perplexity import token_nll

pytestmark = pytest.mark.cpu
SCRIPTS = ROOT / "tests" / "distributed"
LOOPBACK_ADDRESS = "127.0.0.1"


def free_loopback_port():
    with socket.socket() as probe:
        # Port 0 asks the system for any free port.
        probe.bind((LOOPBACK_ADDRESS, 0))
        _, port = probe.getsockname()
    return port


def loopback_interface():
    """Return the interface's name, which is "lo" on Linux and "lo0" on macOS."""
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def torchrun(script, *, ranks):
    """Run a script on several ranks that talk only over loopback, and return what they printed."""
    options = [
        f"--nproc-per-node={ranks}",
        f"--master-addr={LOOPBACK_ADDRESS}",
        f"--master-port={free_loopback_port()}",
    ]
    return python(
        "-m", "torch.distributed.run", *options, script, GLOO_SOCKET_IFNAME=loopback_interface()
    )


@only("tensorflow")
def test_mirrored_strategy_gives_the_results_of_one_device():
    output = python(SCRIPTS / "on_tensorflow.py")

    assert "passed" in output


@only("jax")
def test_data_and_model_parallelism_give_the_results_of_one_device():
    output = python(SCRIPTS / "on_jax.py", JAX_NUM_CPU_DEVICES="4")

    assert "passed" in output


@only("jax")
def test_lazy_logits_are_right_and_cheap_on_any_sharding():
    output = python(SCRIPTS / "on_jax_lazy_logits.py", JAX_NUM_CPU_DEVICES="4")

    assert "passed" in output


@only("torch")
def test_two_ranks_give_the_results_of_one_process():
    output = torchrun(SCRIPTS / "on_torch.py", ranks=2)

    assert output.count("passed") == 2


@pytest.mark.example
@only("torch")
def test_the_sharded_corpus_example_gives_the_report_of_one_process():
    example = ROOT / "examples" / "sharded_corpus.py"

    report_of_one_rank = torchrun(example, ranks=1)
    report_of_two_ranks = torchrun(example, ranks=2)

    assert report_of_two_ranks == report_of_one_rank
    assert "bits per byte" in report_of_two_ranks


@pytest.fixture
def mesh_of_one_rank():
    """A device mesh on torch's own stand-in for a process group, which starts no threads."""
    from torch.distributed.tensor import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    framework.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        yield init_device_mesh("cpu", mesh_shape=(1,))
    finally:
        framework.distributed.destroy_process_group()


@only("torch")
@pytest.mark.parametrize("mode", ["eager", "compile"])
def test_logits_may_be_a_dtensor_with_a_sharded_vocabulary(mode, mesh_of_one_rank):
    from torch.distributed.tensor import Shard, distribute_tensor

    labels, logits = batch()
    vocabulary_axis = 2
    sharded_logits = distribute_tensor(tensor(logits), mesh_of_one_rank, [Shard(vocabulary_axis)])

    def losses_of(labels):
        return token_nll(labels, sharded_logits, from_logits=True)

    losses = run(mode, losses_of, labels)

    assert_close(losses, oracle.nll(labels, logits))
