"""The state of a training run besides its tensors, and its budget."""

from time import monotonic

from msgspec import Struct

from assignkit.runs.config import Config
from assignkit.training.train_metrics import MetricSums

_MAX_EVALUATION_FRACTION = 0.04  # of a budget in minutes, for intermediate evaluations
_TRAINING_TO_INFERENCE_COST = 2.5  # per image
# Added to the step count when estimating the step time, because the first steps are slow.
_SLOW_START_STEPS = 10

# The checkpoint keys of the fields that are not stored under their own names.
_STORED_KEYS = {
    "skipped_steps": "skipped",
    "consecutive_skipped_steps": "failing",
    "setup_seconds": "setup",
    "data_wait_seconds": "waiting",
    "evaluation_seconds": "evaluations",
    "loss_sums": "losses",
    "loss_step_count": "counted",
    "metric_sums": "tally",
    "best_row": "best",
}


class TrainState(Struct, kw_only=True, rename=_STORED_KEYS):
    """The counters and metrics in a checkpoint. Durations are totals over all resumed sessions.

    Attributes:
        step: The number of batches consumed, including those of skipped steps.
        skipped_steps: The number of steps whose loss or gradient was not finite.
        consecutive_skipped_steps: The number of skipped steps since the last finite step.
        seconds: The elapsed time at the last checkpoint.
        setup_seconds: The elapsed time before the first step.
        data_wait_seconds: The time spent waiting for batches.
        evaluation_seconds: The duration of each evaluation.
        loss_sums: The sum of each loss term in the current epoch.
        loss_step_count: The number of steps summed in `loss_sums`.
        metric_sums: The other metrics of the current epoch, summed over all processes.
        history: One row of metrics per epoch.
        best_row: The row with the highest validation AP. The run directory has its weights.
        tracker_run_ids: The id of the run in each experiment tracker.
    """

    step: int = 0
    skipped_steps: int = 0
    consecutive_skipped_steps: int = 0
    seconds: float = 0.0
    setup_seconds: float = 0.0
    data_wait_seconds: float = 0.0
    evaluation_seconds: list[float] = []
    loss_sums: dict[str, float] = {}
    loss_step_count: int = 0
    metric_sums: MetricSums = {}
    history: list[dict[str, float]] = []
    best_row: dict[str, float] = {}
    tracker_run_ids: dict[str, str] = {}


class Budget:
    """Converts the limits on steps, epochs and minutes into a progress from 0 to 1.

    Args:
        val_image_count: The size of the validation split. A time limit reserves time for the last evaluation.
        start_time: The `time.monotonic()` at which this session started.
    """

    def __init__(
        self, config: Config, state: TrainState, steps_per_epoch: int, val_image_count: int, start_time: float
    ) -> None:
        step_limits = config.steps, config.epochs and config.epochs * steps_per_epoch
        self._max_steps = min(filter(None, step_limits), default=None)
        self._steps_per_epoch, self._eval_every = steps_per_epoch, config.eval_every
        self._early_stopping = config.early_stopping
        self._max_seconds = None if config.minutes is None else config.minutes * 60
        self._state, self._start_time = state, start_time - state.seconds
        self._evaluation_cost_in_steps = val_image_count / config.batch_size / _TRAINING_TO_INFERENCE_COST

    @property
    def elapsed_seconds(self) -> float:
        """The wall time of the run, over all sessions."""
        return monotonic() - self._start_time

    def compute_progress(self, step: int) -> float:
        """Return the fraction of the budget used before `step`: by steps or by time, whichever is larger."""
        step_progress = step / self._max_steps if self._max_steps else 0.0
        state = self._state
        if self._max_seconds is None or state.step == 0:
            return min(1.0, step_progress)
        training_seconds = self.elapsed_seconds - state.setup_seconds
        if state.evaluation_seconds:
            reserved_seconds = state.evaluation_seconds[-1]
        else:
            reserved_seconds = (
                self._evaluation_cost_in_steps * training_seconds / (state.step + _SLOW_START_STEPS)
            )
        available_seconds = max(1e-9, self._max_seconds - state.setup_seconds - reserved_seconds)
        return min(1.0, max(step_progress, training_seconds / available_seconds))

    def is_evaluation_due(self) -> bool:
        """Return whether `eval_every` selects the current epoch, and a time limit allows its evaluation."""
        if not self._eval_every or self._state.step // self._steps_per_epoch % self._eval_every:
            return False
        allowed_seconds = _MAX_EVALUATION_FRACTION * self.elapsed_seconds
        return self._max_seconds is None or sum(self._state.evaluation_seconds) <= allowed_seconds

    def should_stop_early(self) -> bool:
        """Return whether the AP has not improved in `early_stopping` validations. False while the best AP is 0."""
        if self._early_stopping is None or not self._state.best_row.get("ap"):
            return False
        aps = [row["ap"] for row in self._state.history if "ap" in row]
        return len(aps) - 1 - aps.index(max(aps)) >= self._early_stopping
