"""One option's schedule, bound to an algorithm and to a run's length."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from math import ceil
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from downslope.algorithms.options import Options
from downslope.errors import ConfigError
from downslope.schedules.bound import STEP, BoundSchedule, initial_key
from downslope.schedules.lengths import RunLength, Span
from downslope.schedules.options import OptionSchedule, numbers_in
from downslope.schedules.torch_types import TorchSchedule
from downslope.validation import allowed, brief, plain, validate

_SAMPLES = 32


@cache
def _checker(model: type[Options], name: str) -> TypeAdapter[Any]:
    annotation = model.model_fields[name].rebuild_annotation()
    return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))


class BoundOption:
    """One option of one algorithm on a schedule, for a run's length."""

    def __init__(self, key: str, given: OptionSchedule, options: Options, run: RunLength) -> None:
        self.key, self.given, self.model = key, given, type(options)
        self.name, _, index = key.removesuffix("]").partition("[")
        self.base_key = initial_key(self.name)
        self._index = int(index) if index else None
        self._is_whole = type(numbers_in(options)[key]) is int
        self.refit(run)

    def refit(self, run: RunLength) -> None:
        """Bind it to a run of this length."""
        self._bound = BoundSchedule(self.given.schedule, run, self.given.path)

    def number_in(self, option: Any) -> Any:
        """The scheduled number in a value of the option, or None if that has none."""
        value = plain(option)
        if self._index is None:
            return value
        return value[self._index] if isinstance(value, tuple) and self._index < len(value) else None

    def value(self, group: Mapping[str, Any]) -> Any:
        """The option for the step that comes next."""
        base, step = self.number_in(group[self.base_key]), group[STEP]
        if not isinstance(base, int | float):
            message = f"got {brief(group[self.base_key])}; expected a value for {self.name}"
            raise ConfigError.at(("param_groups", self.base_key), message)
        number = self._bound.at(base, step).lr
        value: Any = number
        checker = _checker(self.model, self.name)
        try:
            value = round(number) if self._is_whole else float(number)
            if self._index is not None:
                items = plain(group[self.name])
                value = (*items[: self._index], value, *items[self._index + 1 :])
            checker.validate_python(value)
        except (ValidationError, OverflowError, ValueError):
            expected = f"{self.name} must be {allowed(checker.json_schema())}"
            message = f"gives {number:g} at step {step}, but {expected}"
            raise ConfigError.at(self.given.path, message) from None
        return value

    def check_values(
        self, group: Mapping[str, Any], options: Options, resizes: Callable[[Options], bool] | None
    ) -> None:
        """Try steps from all over the run, so that a value which is refused shows now."""
        span, last = self._bound.span, 1.0
        length = self.given.schedule.stated_length
        with suppress(ConfigError):  # A schedule may do without the length of the run.
            last = Span(span.run, "step", ()).ticks(length or 1)
        with suppress(ConfigError):
            last = Span(span.run, "step", ()).total
        last = 1 if isinstance(self.given.schedule, TorchSchedule) else last  # A replay is slow.
        others = {name: getattr(options, name) for name in options.model_fields_set}
        for step in sorted({ceil(last * at / _SAMPLES) for at in range(_SAMPLES + 1)}):
            value = self.value({**group, STEP: step})
            try:
                then = validate(self.model, others | {self.name: value})
            except ConfigError as error:
                message = f"gives {brief(value)} at step {step}, which is refused: {error}"
                raise ConfigError.at(self.given.path, message) from None
            if self._is_whole and resizes and resizes(then):
                message = f"gives {value} at step {step}, and the state cannot change its size"
                raise ConfigError.at(self.given.path, f"{message}; keep {self.name} fixed")
