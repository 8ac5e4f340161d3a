"""Print one peer package's estimate, in nats, for the arrays of a .npz file.

`accuracy` runs this with the Python of the peers' environment, which needs NumPy 1.
"""

import json
import math
import resource
import sys
from time import process_time
from typing import Any

import numpy as np

EPOCHS, RATE = 8, 1e-3  # latentmi's defaults, 300 and 1e-4, take it far past the limit on time.


def latentmi(path: str) -> float:
    """Between z and the variables that the encoder reads. It answers in bits."""
    import torch
    from latentmi import lmi

    torch.manual_seed(0)
    arrays = np.load(path)
    pointwise = lmi.estimate(arrays["source"], arrays["z"], epochs=EPOCHS, lr=RATE)[0]
    return float(np.nanmean(pointwise)) * math.log(2)


def gmm_mi(path: str) -> float:
    """It takes two scalars, so this adds up each coordinate's information about its own mean."""
    from gmm_mi.mi import EstimateMI
    from gmm_mi.param_holders import (
        GMMFitParamHolder,
        MIDistParamHolder,
        SelectComponentsParamHolder,
    )

    def one(mean: Any, z: Any) -> float:
        fitting = GMMFitParamHolder(threshold_fit=1e-3, reg_covar=1e-6)
        estimator = EstimateMI(fitting, SelectComponentsParamHolder(threshold_components=1e-3))
        once = MIDistParamHolder(n_bootstrap=0)
        return float(estimator.fit_estimate(mean, z, mi_dist_params=once)[0])

    arrays = np.load(path)
    pairs = zip(arrays["mean"].T, arrays["z"].T, strict=True)
    return sum(one(mean, z) for mean, z in pairs if mean.std() > 0)


if __name__ == "__main__":
    peer, path, limit = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_CPU, (int(limit), int(limit)))
    np.random.seed(0)
    value = {"latentmi": latentmi, "gmm-mi": gmm_mi}[peer](path)
    print()  # latentmi leaves its line of progress open.
    print(json.dumps({"value": value, "seconds": process_time()}))
