"""The mesh, with threads for ranks, on real sockets and shared memory."""

import contextlib
import functools
import math
import os
import socket
import time
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_tf_runner._collectives import host, links, mesh, native
from spark_tf_runner._peers.group import OutOfStepError, PeerLostError
from spark_tf_runner._protocol import auth_socket, net
from spark_tf_runner._protocol.tls import Credentials
from tests.collectives.threads import joined, on_each, on_hosts_of

pytestmark = pytest.mark.fast
SIZES, LAYOUTS = (2, 3, 5, 8, 11), ("one host", "a host each", "two to a host")


def on_hosts(layout):
    return on_hosts_of({"a host each": 1, "two to a host": 2, "three to a host": 3}.get(layout, 99))


def new_meshes(cleanup, size, layout="one host", *, connect=True):
    peers = cleanup.enter_context(joined(size))
    made = [mesh.Mesh(each, net.LOOPBACK) for each in peers]
    for each in made:
        cleanup.callback(each.close)
    if connect:
        with on_hosts(layout):
            assert on_each(made, lambda _, each: each.connect("test")) == [True] * size
    return made, peers


@pytest.fixture(scope="module", autouse=True, params=["native", "Python"])
def code(request):
    if request.param == "native" and native.library() is None:
        pytest.skip("This installation was made without a compiler.")
    with without_native_code() if request.param == "Python" else contextlib.nullcontext():
        yield request.param


def without_native_code():
    return mock.patch.object(native, "library", return_value=None)


@pytest.fixture
def make():
    with contextlib.ExitStack() as cleanup:
        yield functools.partial(new_meshes, cleanup)


@pytest.fixture(scope="module")
def meshes(code):
    """One host; hosts of two ranks and one; of three and two; of two each; of a rank each."""
    layouts = ("one host", "two to a host", "three to a host", "two to a host", "a host each")
    with contextlib.ExitStack() as cleanup:
        yield {n: new_meshes(cleanup, n, x)[0] for n, x in zip(SIZES, layouts, strict=True)}


def sums(made, arrays):
    return on_each(made, lambda rank, each: each.all_reduce(arrays[rank]))


sizes = st.sampled_from(SIZES)
dtypes = st.sampled_from([np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int64])


@settings(max_examples=25)
@given(sizes, st.lists(st.integers(0, 7), max_size=3), dtypes)
def test_every_rank_gets_the_sum(meshes, size, shape, dtype):
    arrays = np.random.default_rng(0).integers(-20, 20, (size, *shape))
    for total in on_each(
        meshes[size], lambda rank, each: each.all_reduce(arrays[rank].astype(dtype))
    ):
        assert (total.dtype, total.shape) == (dtype, tuple(shape))
        np.testing.assert_array_equal(total.astype(int), arrays.sum(axis=0))


@settings(max_examples=25)
@given(sizes, st.lists(st.integers(0, 5), min_size=11, max_size=11))
def test_every_rank_gets_all_rows_in_order(meshes, size, counts):
    arrays = [np.random.default_rng(rank).random(counts[rank]) for rank in range(size)]
    for rows in on_each(meshes[size], lambda rank, each: each.all_gather(arrays[rank])):
        np.testing.assert_equal(rows, arrays)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("count", [1, 2_000_000])
def test_closing_frees_a_rank_that_waits(make, layout, count):
    _, error = on_each(
        make(2, layout)[0],
        lambda rank, each: each.all_reduce(np.ones(count)) if rank else each.close(),
    )
    assert isinstance(error, PeerLostError)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [2, 6])
def test_sums_are_the_same_bits_on_every_rank_with_and_without_native_code(make, size, layout):
    made = make(size, layout)[0]
    with without_native_code():
        in_python = make(size, layout)[0]
    for count in (0, 1, 9_001, 65_536, 300_007):
        arrays = np.random.default_rng(0).standard_normal((size, count), "f")
        totals = [*sums(made, arrays), *sums(in_python, arrays)]
        np.testing.assert_allclose(totals[0], arrays.sum(axis=0), atol=1e-5)
        assert len({each.tobytes() for each in totals}) == 1


def test_a_host_where_one_rank_lacks_the_native_code_does_without(make):
    with mock.patch.object(native, "library", side_effect=[None, *[native.library()] * 9]):
        made, _ = make(3)
    assert [each.native_host for each in made] == [None] * 3
    assert on_each(made, lambda _, each: each.all_reduce(np.ones(99_999)).min()) == [3] * 3


@pytest.mark.parametrize("size", SIZES)
def test_rows_that_take_several_rounds_are_gathered(meshes, size):
    arrays = [np.random.default_rng(rank).random(rank % 3 * 40_000) for rank in range(size)]
    for rows in on_each(meshes[size], lambda rank, each: each.all_gather(arrays[rank])):
        np.testing.assert_equal(rows, arrays)


@pytest.mark.parametrize(("size", "hosts"), [(2, 1), (3, 2), (5, 2), (8, 4), (11, 11)])
def test_a_large_sum_crosses_the_network_once_for_each_host(meshes, size, hosts):
    arrays, sent, original = np.ones((size, 132_000)), [], links.Link.send

    def send(link, header, parts):
        sent.extend(each.nbytes for each in parts)
        return original(link, header, parts)

    with mock.patch.object(links.Link, "send", send):
        sums(meshes[size], arrays)
    assert sum(sent) == 2 * (hosts - 1) * arrays[0].nbytes


@pytest.mark.parametrize("size", SIZES)
def test_large_arrays_are_summed_for_any_number_of_ranks(meshes, size):
    arrays = np.random.default_rng(0).integers(-99, 99, (size, 100_003))
    for total in sums(meshes[size], arrays):
        np.testing.assert_array_equal(total, arrays.sum(axis=0))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.complex128])
def test_large_arrays_of_any_type_are_summed(meshes, dtype):
    arrays = np.random.default_rng(0).integers(-20, 20, (5, 200_003, 3), np.int8)
    for total in on_each(
        meshes[5],
        lambda rank, each: each.all_reduce(arrays[rank].astype(dtype)),
    ):
        assert total.tobytes() == arrays.sum(axis=0).astype(dtype).tobytes()


@pytest.mark.parametrize("size", [2, 5, 8])
def test_the_hops_grow_with_the_logarithm_of_the_hosts(make, size):
    made, small, large = make(size, "a host each")[0], np.ones(1), np.ones(100_000)

    def hops(operation):
        with mock.patch.object(links, "run_together", wraps=links.run_together) as run:
            on_each(made, lambda _, each: operation(each))
        return len(run.call_args_list) / size / math.ceil(math.log2(size))

    assert hops(lambda each: each.all_reduce(small)) == 1
    assert hops(lambda each: each.all_gather(small)) == 1
    assert hops(lambda each: each.all_reduce(large)) == 2


def test_only_ranks_of_one_host_share_memory(make):
    shared, tcp = {"shared memory"}, {"TCP"}
    found = [[each.transports() for each in make(4, layout)[0]] for layout in LAYOUTS]
    assert found == [[shared] * 4, [tcp] * 4, [shared | tcp] * 4]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(os, "memfd_create"), (host.mmap, "mmap"), (auth_socket, "LocalListener")],
)
def test_without_shared_memory_the_ranks_of_a_host_use_tcp(make, owner, name):
    with mock.patch.object(owner, name, side_effect=PermissionError):
        made, _ = make(3)
    assert [each.transports() for each in made] == [{"TCP"}] * 3
    assert on_each(made, lambda _, each: each.all_reduce(np.ones(99_999)).min()) == [3] * 3


def test_the_shared_memory_has_no_name_that_could_be_left_behind():
    with host.new_memory(2) as descriptor:
        assert os.fstat(descriptor).st_nlink == 0


def test_the_unix_socket_serves_nobody_without_the_token():
    served = []
    listener = auth_socket.LocalListener(Credentials("token"), served.append)
    with contextlib.closing(listener), pytest.raises(ConnectionError):
        auth_socket.connect_locally(listener.name, Credentials("another"), 5)
    assert served == []
    with socket.socket(socket.AF_UNIX) as sock, pytest.raises(ConnectionRefusedError):
        sock.connect(listener.name)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_rank_that_waits_sleeps_instead_of_polling(make, layout):
    def work(rank, each):
        time.sleep(0.3 * rank)
        before = time.thread_time()
        each.all_reduce(np.ones(1))
        return time.thread_time() - before

    assert on_each(make(2, layout)[0], work)[0] < 0.1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_rank_whose_array_is_far_larger_leaves_no_rank_waiting(make, layout):
    def work(rank, each):
        with contextlib.closing(each):
            return each.all_reduce(np.ones(2_000_000 if rank == 2 else 1))

    errors = {type(each) for each in on_each(make(6, layout)[0], work)}
    assert errors - {PeerLostError} == {OutOfStepError}


def test_sums_larger_than_the_sockets_buffers_agree_to_the_last_bit(meshes):
    arrays = np.random.default_rng(0).random((3, 4_000_001), "f")
    first, *others = on_each(meshes[3], lambda rank, each: each.all_reduce(arrays[rank]))
    np.testing.assert_allclose(first, arrays.sum(axis=0), 1e-6)
    assert [each.tobytes() == first.tobytes() for each in others] == [True, True]


@pytest.mark.filterwarnings("error")
def test_an_overflow_is_infinite_on_every_rank_without_a_warning(meshes):
    totals = on_each(meshes[2], lambda _, each: each.all_reduce(np.float16([6e4, 1])).tolist())
    assert totals == [[np.inf, 2]] * 2


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_gradients_that_differ_in_size_are_named(make, layout):
    errors = on_each(make(2, layout)[0], lambda rank, each: each.all_reduce(np.ones(1 + rank)))
    assert [type(each) for each in errors] == [OutOfStepError] * 2
    assert "Rank 1 has 16 bytes of gradients, but rank 0 has 8" in str(errors[0])


def test_ranks_in_different_operations_are_named(make):
    calls = ("all_reduce", "all_gather")
    errors = on_each(make(2)[0], lambda rank, each: getattr(each, calls[rank])(np.ones(1)))
    assert [(type(x), "sparse gradients" in str(x)) for x in errors] == [(OutOfStepError, True)] * 2


def test_a_rank_that_goes_on_after_an_error_frees_the_others_and_the_mesh_mends(make):
    made, peers = make(3)

    def work(rank, each):
        with pytest.raises(KeyError if rank == 1 else PeerLostError), each.used_by("first"):
            if rank == 1:
                raise KeyError
            each.all_reduce(np.ones(9))
        peers[rank].all_gather(None, "a barrier")
        with each.used_by("second"):
            with contextlib.suppress(KeyError), each.used_by("nested"):
                raise KeyError
            peers[rank].all_gather(None, "a barrier")
            return each.all_reduce(np.array([rank])).tolist()

    assert on_each(made, work) == [[3]] * 3


def test_one_closed_port_is_known_to_all_ranks(make, monkeypatch):
    made, _ = make(3, connect=False)
    opened = []

    class FirstIsClosed(auth_socket.Listener):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            opened.append(self)
            if opened[0] is self:
                self.stop_listening()

    monkeypatch.setattr(auth_socket, "Listener", FirstIsClosed)
    with on_hosts("a host each"):
        assert on_each(made, lambda _, each: each.connect("test")) == [False] * 3
