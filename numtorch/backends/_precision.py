"""How exact float32 work must be: a tree of switches, in which "none" defers to the one above.

Only matrix products and cuDNN's convolutions make use of a lower precision. All else is always "ieee".
"""

from __future__ import annotations

from numtorch.core import plan_cache
from numtorch.kernels import precision as products
from numtorch.kernels import switches

_ANY, _ON_GPU = ("none", "ieee", "tf32", "bf16"), ("none", "ieee", "tf32")


class Level:
    __slots__ = ("_name", "_parent", "_allowed", "_own", "_initial")  # so that setting any other name is an error

    def __init__(self, name: str, parent: Level | None, allowed: tuple[str, ...], initial: str = "none") -> None:
        """`initial` holds until this switch, or one above it, is set."""
        self._name, self._parent, self._allowed, self._own, self._initial = name, parent, allowed, "none", initial

    @property
    def fp32_precision(self) -> str:
        """The precision that is allowed here: "ieee", "tf32", "bf16", or "none" if nobody has said."""
        found = self._parent.fp32_precision if self._parent and self._own == "none" else self._own
        return self._initial if found == "none" else found if found in self._allowed else "none"

    @fp32_precision.setter
    def fp32_precision(self, value: str) -> None:
        if value not in self._allowed:
            raise RuntimeError(f"{self._name}.fp32_precision must be one of {', '.join(self._allowed)}; got {value!r}")
        self.restore((value, "none"))

    def saved(self) -> tuple[str, str]:
        return self._own, self._initial

    def restore(self, saved: tuple[str, str]) -> None:
        self._own, self._initial = saved
        if (CUDA_MATMUL.fp32_precision == "tf32") == (products.float32_matmul == "highest"):
            products.set_float32_matmul_precision("high" if CUDA_MATMUL.fp32_precision == "tf32" else "highest")
        switches.cudnn = switches.cudnn._replace(allow_tf32=CUDNN_CONV.fp32_precision == "tf32")
        if products.cpu_rounds_to_bfloat16 != (MKLDNN_MATMUL.fp32_precision == "bf16"):
            products.cpu_rounds_to_bfloat16 ^= True
            plan_cache.clear_all()

    def as_property(self) -> property:
        """For a module or an object that has this switch as its own `fp32_precision`."""
        return property(lambda _: self.fp32_precision, lambda _, value: setattr(self, "fp32_precision", value))


EVERYWHERE = Level("backends", None, _ANY)
CUDA, MKLDNN = Level("backends.cudnn", EVERYWHERE, _ON_GPU), Level("backends.mkldnn", EVERYWHERE, _ANY)
CUDA_MATMUL = Level("backends.cuda.matmul", CUDA, _ON_GPU)
CUDNN_CONV, CUDNN_RNN = (Level(f"backends.cudnn.{op}", CUDA, _ON_GPU, "tf32") for op in ("conv", "rnn"))
MKLDNN_MATMUL, MKLDNN_CONV, MKLDNN_RNN = (
    Level(f"backends.mkldnn.{op}", MKLDNN, _ANY) for op in ("matmul", "conv", "rnn")
)


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", a GPU may round float32 operands to TF32's 10 bits of mantissa, for its tensor cores.

    With "medium", a CPU that has a dot product of bfloat16s may round them to that dtype's 7.
    """
    products.set_float32_matmul_precision(precision)
    CUDA_MATMUL.fp32_precision = "ieee" if precision == "highest" else "tf32"
    MKLDNN_MATMUL.fp32_precision = {"highest": "ieee", "high": "tf32", "medium": "bf16"}[precision]
