"""Each gradient mode, by its name in a recipe."""

from downslope.gradients.base import GradientMode
from downslope.gradients.compress import Compress
from downslope.gradients.offload import Offload
from downslope.gradients.release import Release

MODES: dict[str, type[GradientMode]] = {
    it.name: it for it in (GradientMode, Release, Compress, Offload)
}
