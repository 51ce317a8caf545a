"""What numtorch can run on, under the names by which programs tell PyTorch's builds apart."""

from numtorch.backends.cuda import is_built as _has_cuda_extra
from numtorch.torch_version import TORCH_VERSION as __version__

__all__ = ["__version__", "cuda", "debug", "git_version", "hip", "rocm", "xpu"]

cuda = "13.0" if _has_cuda_extra() else None
hip = rocm = xpu = None
debug = False
git_version = "Unknown"
