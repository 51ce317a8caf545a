"""DLPack and `__array__`, with live NumPy, PyTorch, matplotlib and scikit-learn."""

import ctypes
import weakref

import numpy as np
import pytest
import torch
from processes import finish, start_python

import numtorch
from numtorch import dtypes
from numtorch.core import dlpack

VIEWS = [
    lambda x: x,
    lambda x: x.t(),
    lambda x: x[1:, ::2],
    lambda x: x[1, 2],
    lambda x: x[:0],
    lambda x: x[0].expand(2, 4),
]


def assert_shared(a, b):
    assert (a.shape, str(a.dtype), a.tolist()) == (b.shape, str(b.dtype), b.tolist())
    assert not a.numel() or (a.data_ptr(), a.stride()) == (b.data_ptr(), b.stride())


class Producer:
    """Has nothing but the protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldProducer(Producer):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_goes_both_ways(dtype):
    theirs = torch.arange(5).to(getattr(torch, dtype._name))
    for ours in (numtorch.from_dlpack(theirs), numtorch.utils.dlpack.from_dlpack(torch.to_dlpack(theirs))):
        assert_shared(ours, theirs)
        assert_shared(torch.from_dlpack(ours), theirs)
        assert_shared(torch.from_dlpack(numtorch.to_dlpack(ours)), theirs)
    if dtype is not dtypes.bfloat16:
        array = np.from_dlpack(ours)
        assert (array.dtype.name, array.ctypes.data) == (dtype._name, ours.data_ptr())
        assert_shared(numtorch.from_dlpack(array), theirs)


@pytest.mark.parametrize("view", VIEWS)
def test_views_go_both_ways(view):
    ours, theirs = (view(lib.arange(12.0).reshape(3, 4)) for lib in (numtorch, torch))
    assert_shared(torch.from_dlpack(ours), ours)
    assert_shared(numtorch.from_dlpack(theirs), theirs)


@pytest.mark.parametrize(
    "call",
    [
        "x.__dlpack_device__()",
        "x.to('meta').__dlpack_device__()",
        "x.to('meta').__dlpack__()",
        "x.requires_grad_().__dlpack__()",
        "lib.to_dlpack(x.requires_grad_())",
        "lib.to_dlpack(a)",
        *(f"x.__dlpack__(stream={stream})" for stream in (None, -1, 1, "'a'")),
        *(f"x.__dlpack__(max_version={version})" for version in (None, (0, 8), (1, 0), (2, 0))),
        *(f"x.__dlpack__(dl_device={device})" for device in ((1, 0), (7, 0))),
        *(f"lib.from_dlpack({each}, copy={copy})" for each in ("x", "a", "old") for copy in (None, True, False)),
        "lib.from_dlpack(x.__dlpack__(copy=True))",
        "lib.from_dlpack(a, device='cpu')",
        "lib.from_dlpack(a, device='meta')",
        "lib.from_dlpack(a.__dlpack__(), copy=True)",
        "[lib.from_dlpack(capsule) for capsule in [a.__dlpack__()] * 2]",
        "lib.from_dlpack(3)",
        *(f"lib.{function}(Producer(a))" for function in ("tensor", "as_tensor", "asarray")),
        "lib.asarray(a.__dlpack__())",
        "lib.asarray(a.__dlpack__(), dtype=lib.float64)",
        "{each.name: each.value for each in lib.utils.dlpack.DLDeviceType}",
    ],
)
def test_as_pytorch(call):
    def outcome(lib):
        a = np.arange(3, dtype="float32")
        try:
            result = eval(call, {"lib": lib, "a": a, "x": lib.from_numpy(a), "old": OldProducer(a), **globals()})
        except Exception as error:
            return type(error)
        if isinstance(result, lib.Tensor):
            return repr(result), result.data_ptr() == a.ctypes.data
        return repr(result).partition(" at 0x")[0]

    assert outcome(numtorch) == outcome(torch)


def test_read_only_memory_stays_so():
    tensor = numtorch.from_dlpack(np.frombuffer(bytes(8), "float32"))
    with pytest.raises(RuntimeError, match="read-only"):
        tensor.zero_()
    assert not np.from_dlpack(tensor).flags.writeable
    assert np.from_dlpack(tensor, copy=True).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        numtorch.to_dlpack(tensor)


def test_a_refused_capsule_is_left_whole():
    capsule = np.arange(3.0)[::-1].__dlpack__()
    with pytest.raises(BufferError, match="negative strides"):
        numtorch.from_dlpack(capsule)
    assert '"dltensor"' in repr(capsule)
    with pytest.raises(BufferError, match="no dtype"):
        numtorch.from_dlpack(torch.empty(2, dtype=torch.float4_e2m1fn_x2))


@pytest.mark.parametrize(
    "hold",
    [
        lambda array: numtorch.from_dlpack(array)[1:],
        lambda array: numtorch.from_dlpack(array.__dlpack__()),
        lambda array: numtorch.to_dlpack(numtorch.from_numpy(array)),
        lambda array: numtorch.from_numpy(array).__dlpack__(max_version=(1, 0)),
        lambda array: torch.from_dlpack(numtorch.from_dlpack(array)),
    ],
)
def test_memory_lives_as_long_as_its_last_holder_and_an_exception_survives_its_release(hold):
    array = np.arange(3.0)
    alive, holders = weakref.ref(array), [hold(array)]
    del array
    assert alive() is not None
    with pytest.raises(ZeroDivisionError):
        print(holders.pop(), 1 / 0)  # the holder dies on the stack, as the exception unwinds it
    assert alive() is None


def test_a_deleter_in_python_runs_once_and_does_not_lose_an_exception():
    calls, array = [], np.arange(3.0)
    capsule = array.__dlpack__()
    managed = dlpack._opened(capsule)[1]
    original = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(managed.deleter)
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda handle: calls.append(original(handle)))
    managed.deleter = ctypes.cast(deleter, ctypes.c_void_p)
    with pytest.raises(ZeroDivisionError):
        print(numtorch.from_dlpack(capsule), 1 / 0)
    del capsule
    assert len(calls) == 1


def test_a_foreign_thread_may_delete_and_exit_is_clean():
    program = """
        import ctypes, sys, weakref, numtorch
        assert not {"numpy", "numtorch.core.dlpack"} & sys.modules.keys()
        from numtorch.core import dlpack

        def consumed(tensor):
            capsule = numtorch.to_dlpack(tensor)
            managed = dlpack._opened(capsule)[1]
            dlpack._rename(capsule, dlpack._USED[b"dltensor"])
            return ctypes.c_void_p(managed.deleter), ctypes.c_void_p(ctypes.addressof(managed))

        libc, thread, tensor = ctypes.CDLL(None), ctypes.c_void_p(), numtorch.ones(3)
        alive, call = weakref.ref(tensor._storage), consumed(tensor)
        del tensor
        assert alive() is not None
        libc.pthread_create(ctypes.byref(thread), None, *call)
        libc.pthread_join(thread, None)
        print(alive())

        getattr(libc, "__cxa_atexit")(*consumed(numtorch.ones(3)), None)  # after the interpreter has gone
        left = numtorch.to_dlpack(numtorch.ones(3)), numtorch.from_dlpack(numtorch.ones(3))
    """
    assert finish(start_python(program)) == ("None", "")


@pytest.mark.cuda
def test_cuda_tensors_are_shared_and_the_consumers_stream_waits():
    x, side = numtorch.zeros(4, device="cuda"), numtorch.cuda.Stream()
    assert x.__dlpack_device__() == (2, 0)
    assert numtorch.zeros(4).pin_memory().__dlpack_device__() == (3, 0)
    with numtorch.cuda.stream(side):
        shared = numtorch.from_dlpack(x)
    assert (shared.device, shared.data_ptr()) == (x.device, x.data_ptr())
    x.fill_(2)
    capsule = x.__dlpack__(stream=side.cuda_stream)
    with numtorch.cuda.stream(side):
        assert numtorch.from_dlpack(capsule).tolist() == [2] * 4
    assert np.from_dlpack(x, device="cpu").tolist() == numtorch.from_dlpack(x, device="cpu").tolist() == [2] * 4
    assert numtorch.from_dlpack(np.ones(2), device="cuda").is_cuda
    with pytest.raises(ValueError, match="copy=False"):
        numtorch.from_dlpack(x, device="cpu", copy=False)
    with pytest.raises(BufferError, match="per-thread"):
        x.__dlpack__(stream=2)


def test_numpy_shares_unless_it_is_asked_to_copy():
    x = numtorch.arange(6.0).reshape(2, 3).t()
    for array in (np.asarray(x), np.array(x, copy=False), np.asarray(x, "float32")):
        assert (array.ctypes.data, array.strides) == (x.data_ptr(), (4, 12))
    for array in (np.array(x), np.asarray(x, copy=True), np.asarray(x, "float64")):
        assert array.ctypes.data != x.data_ptr()
        assert array.tolist() == x.tolist()
    with pytest.raises(ValueError, match="copy"):
        np.array(x, "float64", copy=False)
    assert isinstance(np.sqrt(x), numtorch.Tensor)


def both(function):
    """Its results for numtorch's tensors and for PyTorch's."""
    random = np.random.default_rng(0)
    x, y = random.random((12, 3), "float32"), np.arange(12) % 2
    return [function(lib.from_numpy(x), lib.from_numpy(y)) for lib in (numtorch, torch)]


@pytest.mark.filterwarnings("ignore:__array:DeprecationWarning")  # PyTorch's
def test_matplotlib_draws_the_same_picture():
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    def pixels(x, y):
        canvas = FigureCanvasAgg(Figure(dpi=30))
        lines, image = canvas.figure.subplots(2)
        lines.plot(x)
        lines.plot([x[0, 0], x[1, 1]], x[:2, 2])
        lines.scatter(x[:, 0], x[:, 1], c=y, s=x[:, 2] * 50)
        lines.hist(x[:, 0], bins=4)
        lines.bar(y[:2], x[0, :2])
        image.imshow(x.t(), vmin=x.min())
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())

    np.testing.assert_array_equal(*both(pixels))


@pytest.mark.filterwarnings("ignore:__array:DeprecationWarning")
def test_scikit_learn_gives_the_same_answers():
    from sklearn import linear_model, metrics, model_selection

    def answers(x, y):
        x_train, x_test, y_train, y_test = model_selection.train_test_split(x, y, random_state=0, stratify=y)
        model = linear_model.LogisticRegression().fit(x_train, y_train)
        scores = metrics.accuracy_score(y_test, model.predict(x_test)), metrics.roc_auc_score(y, x[:, 0])
        return type(x_test).__name__, x_test.tolist(), model.coef_.tolist(), scores

    ours, theirs = both(answers)
    assert ours == theirs


def test_a_tensor_of_pytorch_is_no_operand():
    with pytest.raises(TypeError, match="must be a Tensor"):
        numtorch.tanh(torch.ones(2))
