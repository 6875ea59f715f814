"""What `fxquant.runtimes.executorch.backend` assumes of ExecuTorch's private names."""

import dataclasses
import inspect

import pytest

pytestmark = pytest.mark.runtime


@pytest.fixture
def backend():
    pytest.importorskip("executorch")
    from fxquant.runtimes.executorch import backend

    return backend


def test_preprocessing_builds_its_passes_through_the_name_that_is_replaced(backend):
    assert backend.xnnpack_preprocess.XNNPACKPassManager is backend.XNNPACKPassManager
    assert "XNNPACKPassManager" in inspect.getsource(backend.xnnpack_preprocess.XnnpackBackend.preprocess)


def test_each_pass_that_may_be_left_out_exists(backend):
    names = {each.__name__ for each in backend.XNNPACKPassManager(None, None).passes}
    assert backend._PASSES_FOR.keys() <= names


def test_the_private_options_exist(backend):
    options = {field.name for field in dataclasses.fields(backend.exir.EdgeCompileConfig)}
    assert {"_check_ir_validity", "_skip_dim_order"} <= options


def test_the_pool_of_threads_can_be_read_and_set():
    portable_lib = pytest.importorskip("executorch.extension.pybindings.portable_lib")
    assert portable_lib._threadpool_get_thread_count() >= 1
    assert "num_threads" in portable_lib._unsafe_reset_threadpool.__doc__


def test_the_layout_pass_reads_its_list_of_ops_from_its_class(backend):
    assert "self.memory_sensitive_ops_nchw" in inspect.getsource(backend.ChannelsLastTaggedReshapePass)
