"""Whether a minimiser lies within the tolerance of a point, on positive evidence only.

A short Newton step is not enough. It is a third of the distance for x^4, and it is also short near
a saddle, on an exponential tail, or when the solve has not resolved the weak directions.

The check is a state machine around one evaluation of the loss and one Hessian product, so that a
program holds each once. Its stages, in order:

1. Equilibrate the Hessian, so that the scale of a coordinate does not matter.
2. Take Newton steps until their estimates of the stationary point agree.
3. Project a random vector on the Hessian's null space. If nothing remains, it is definite.
4. Measure the curvature of what remains, to tell a flat direction from a weakly curved one.
5. Probe the loss nearby, for a lower point.
6. Probe it far away, if the flat direction may be a tail that has underflowed.

On a curved manifold of minimisers, as a network has, scaling sends Newton's method far along the
parameters of saturated units. So a check that fails there is tried once more without scaling.
"""

from .check import MinimumEvidence, check_minimum, compute_search_radius

__all__ = ["MinimumEvidence", "check_minimum", "compute_search_radius"]
