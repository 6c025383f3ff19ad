"""Basin maps: the final answer and the settle time of an iterated system, over a plane of initial states."""

from linsys_hf.basin.any_system import lyapunov_map, settle_map
from linsys_hf.basin.field import Field
from linsys_hf.basin.fractal import basin_entropy, boundary_entropy, median_split_exponent, uncertainty_exponent
from linsys_hf.basin.linear_systems import compute_field, load, lyapunov_field, settle_field
from linsys_hf.basin.maps import zoom_window
from linsys_hf.basin.settings import Settings

__all__ = ["Field", "Settings", "lyapunov_map", "settle_map", "zoom_window"]
__all__ += ["basin_entropy", "boundary_entropy", "median_split_exponent", "uncertainty_exponent"]
__all__ += ["compute_field", "load", "lyapunov_field", "settle_field"]
