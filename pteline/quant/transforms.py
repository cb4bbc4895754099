"""The methods that give a model other weights for the same function, which round better."""

from functools import reduce

from pteline.ir.model import Model
from pteline.quant.methods.centring import centre
from pteline.quant.methods.factored_head import factor_head
from pteline.quant.methods.quarot import rotate
from pteline.quant.methods.smoothquant import smooth
from pteline.quant.setup import Setup

# In this order. One that does not apply returns the model as it is.
TRANSFORMS = [smooth, factor_head, rotate, centre]


def transformed(model: Model, setup: Setup) -> Model:
    return reduce(lambda model, transform: transform(model, setup), TRANSFORMS, model)
