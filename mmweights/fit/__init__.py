"""Predict the memory and the disk that training needs, by running it on fake tensors.

predict.py has the public call. It runs a trial (trial.py) inside a simulation (simulation.py),
which writes each allocation in a ledger (ledger.py).
"""

from mmweights.fit.predict import will_it_fit
from mmweights.fit.report import Fit

__all__ = ["Fit", "will_it_fit"]
