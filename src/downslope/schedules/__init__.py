"""Learning-rate schedules. Each is a pure function of the step, and registers itself on import."""

from downslope.schedules import ludwig, modelscope, native, sequence, training_arguments

__all__ = ["ludwig", "modelscope", "native", "sequence", "training_arguments"]
