"""What programs may choose about algorithms. Launches read these."""

from __future__ import annotations

from typing import NamedTuple


class Cudnn(NamedTuple):
    enabled: bool = True
    benchmark: bool = False
    benchmark_limit: int = 10
    deterministic: bool = False
    allow_tf32: bool = True


cudnn = Cudnn()
deterministic = False
tuned = True  # tests turn this off, to compare each tuned kernel with its op's default one
