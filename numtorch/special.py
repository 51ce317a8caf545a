"""Special functions: the ops named `special_*`, and SciPy's names for some top-level functions."""

from numtorch.aten.define.decorators import FUNCTIONS as _FUNCTIONS
from numtorch.aten.define.signatures import publish as _publish
from numtorch.core.dispatcher import OPERATORS as _OPERATORS

_SAME_NAME = (
    "digamma", "erf", "erfc", "erfinv", "exp2", "expm1", "i0", "log1p", "log_softmax", "logit", "logsumexp",
    "polygamma", "round", "sinc", "softmax", "xlogy",
)  # fmt: skip
_OTHER_NAME = {
    "expit": "sigmoid", "gammainc": "igamma", "gammaincc": "igammac", "gammaln": "lgamma", "multigammaln": "mvlgamma",
    "psi": "digamma",
}  # fmt: skip

_MEMBERS = {op.name.removeprefix("special_"): op.entry for op in _OPERATORS.values() if op.name.startswith("special_")}
_MEMBERS |= {name: _FUNCTIONS[_OTHER_NAME.get(name, name)] for name in (*_SAME_NAME, *_OTHER_NAME)}
globals().update(_MEMBERS)
__all__ = sorted(_MEMBERS)
_publish(__name__, globals())
