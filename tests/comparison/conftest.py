import numpy as np
import pytest

from somscape.comparison.design import Design, DesignVariables
from somscape.comparison.variables import Variable


@pytest.fixture
def make_design():
    def build(reference=None, covariates=None, **columns):
        samples = [f"s{i}" for i in range(len(next(iter(columns.values()))))]
        variables = DesignVariables(
            **{name: Variable.from_values(v, samples, name) for name, v in columns.items()},
            covariates=[Variable.from_values(v, samples, n) for n, v in (covariates or {}).items()],
        )
        return Design(samples, np.ones(len(samples), bool), variables, reference)

    return build
