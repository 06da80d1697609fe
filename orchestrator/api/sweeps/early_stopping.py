"""Which trials to end early, by Ray Tune's asynchronous successive halving."""

import math
from types import SimpleNamespace


class EarlyStopping:
    """It only decides. Tune would end a trial's actor at once, and the run must first save and let go of its GPUs."""

    def __init__(self, mode: str, grace_steps: int, every: int = 1, start: int = 0) -> None:
        """Steps count from `start`. Only multiples of `every` are judged, since all trials are validated at those."""
        from ray.tune.schedulers import ASHAScheduler

        limits = {"max_t": 2**62, "grace_period": grace_steps, "reduction_factor": 2}
        self._scheduler = ASHAScheduler(time_attr="step", metric="value", mode=mode, **limits)
        self._grace_steps, self._every, self._start = grace_steps, every, start
        self._trials: dict[str, SimpleNamespace] = {}

    def is_poor(self, name: str, step: int, value: float) -> bool:
        """At `grace_steps`, twice that and so on: whether it is worse than the median of those that came before."""
        if step % self._every or (step := step - self._start) < self._grace_steps:
            return False
        if not math.isfinite(value):
            return True
        if name not in self._trials:
            self._trials[name] = SimpleNamespace(trial_id=name)
            self._scheduler.on_trial_add(None, self._trials[name])
        verdict = self._scheduler.on_trial_result(None, self._trials[name], {"step": step, "value": value})
        return bool(verdict == self._scheduler.STOP)
