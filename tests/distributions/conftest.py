"""The rarer families, and the passes in float32 and on a GPU, run only with `--all`."""

import re
from pathlib import Path

RARE = re.compile(
    "float32|Binomial|Cauchy|Chi2|Continuous|Fisher|Geometric|Gumbel|Half|Inverse|Kumaraswamy|LKJ|Logistic|LowRank"
    "|Multinomial|Pareto|Poisson|Relaxed|Student|VonMises|Weibull|Wishart|Cholesky|Definite|definite|cholesky"
    "|test_gradients_of_draws|test_exponential_families"
)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        here = Path(__file__).parent
        items[:] = [item for item in items if item.path.parent != here or not RARE.search(item.name)]
