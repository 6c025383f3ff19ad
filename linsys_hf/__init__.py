"""A looped transformer that solves linear systems over GF(p), and basin maps of iterated systems."""

# `kuramoto_hf` imports this package too, and does not need matplotlib.
__lazy_modules__ = ["linsys_hf.basin"]

import linsys_hf.basin as basin
from linsys_hf import task
from linsys_hf.basin import fractal, plots
from linsys_hf.modeling.evaluation import Evaluation, evaluate
from linsys_hf.modeling.looped import LoopedTransformerConfig
from linsys_hf.modeling.pretrained import LoopedTransformer
from linsys_hf.modeling.solving import Solution, WrongAnswerWarning

__all__ = ["Evaluation", "LoopedTransformer", "LoopedTransformerConfig", "Solution", "WrongAnswerWarning"]
__all__ += ["basin", "evaluate", "fractal", "plots", "task"]
