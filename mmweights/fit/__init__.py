"""Predict the memory and the disk that training needs, by running it on fake tensors."""

from mmweights.fit.predict import will_it_fit
from mmweights.fit.report import Fit

__all__ = ["Fit", "will_it_fit"]
