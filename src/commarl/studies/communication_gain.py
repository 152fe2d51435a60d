"""Whether communication helps: a method's gain over its muted control, as one line of text and one CSV row."""

from dataclasses import dataclass
from typing import Any, Literal

from commarl.studies.statistics import Estimate, SampleMean, estimate_difference, estimate_recovered_fraction

MUTE_KEY = "channel.mute"
SHARED_VIEW_KEY = "env_args.shared_view"


@dataclass(frozen=True)
class CommunicationGain:
    """The scores of one method and its controls on one task and backend. A missing control is None."""

    method: str
    task: str
    backend: str
    metric: Literal["win_rate", "return"]
    score: SampleMean
    muted: SampleMean | None
    shared_view: SampleMean | None
    bits_per_sender: float | None  # None if the run did not record it
    bits_per_step: float | None  # delivered on all links
    supports_shared_view: bool
    is_shared_view_muted: bool = True
    controls: Literal["trained", "evaluation only"] = "trained"
    interval_over: Literal["seeds", "episodes"] = "seeds"

    @property
    def gain(self) -> Estimate | None:
        return self._estimate_gain(self.score)

    @property
    def shared_view_gain(self) -> Estimate | None:
        return self._estimate_gain(self.shared_view)

    @property
    def recovered_fraction(self) -> Estimate | None:
        if self.muted is None or self.shared_view is None:
            return None
        return estimate_recovered_fraction(self.score, self.muted, self.shared_view)

    @property
    def verdict(self) -> str:
        gain = self.gain
        if gain is None or gain.low is None or gain.high is None:
            return "unknown"
        if gain.low > 0:
            return "yes"
        if gain.high < 0:
            return "no, it is harmful"
        return "not clearly"

    def format_line(self, task_qualifier: str = "") -> str:
        """`task_qualifier` names settings of the task, such as its sight ratio."""
        context = ", ".join(filter(None, [self.backend, task_qualifier]))
        question = f"Does communication help {self.method} on {self.task} ({context})?"
        clauses = [self._format_gain(), self._format_shared_view(), self._format_bits()]
        answer = self.verdict if self.controls == "trained" else f"with controls at evaluation only, {self.verdict}"
        return f"{question} {answer.capitalize()}: {'; '.join(filter(None, clauses))}.{self._format_basis()}"

    def to_record(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            "method": self.method,
            "backend": self.backend,
            "task": self.task,
            "helps": self.verdict,
            "metric": self.metric,
        }
        for name, mean in self._get_means().items():
            record[name] = None if mean is None else mean.value
        estimates = {
            "gain": self.gain,
            "shared_view_gain": self.shared_view_gain,
            "recovered_fraction": self.recovered_fraction,
        }
        for name, estimate in estimates.items():
            values = (None, None, None) if estimate is None else estimate[:3]
            record |= dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
        return record | {
            "bits_per_sender": self.bits_per_sender,
            "bits_per_step": self.bits_per_step,
            "seeds": min(self.list_seed_counts()),
            "interval_over": self.interval_over,
            "controls": self.controls,
            "is_shared_view_muted": None if self.shared_view is None else self.is_shared_view_muted,
        }

    def list_seed_counts(self) -> list[int]:
        return [mean.seed_count for mean in self._get_means().values() if mean is not None]

    def _get_means(self) -> dict[str, SampleMean | None]:
        return {"score": self.score, "muted_score": self.muted, "shared_view_score": self.shared_view}

    def _estimate_gain(self, mean: SampleMean | None) -> Estimate | None:
        if mean is None or self.muted is None:
            return None
        return estimate_difference(mean, self.muted, is_rate=self.metric == "win_rate")

    def _format_gain(self) -> str:
        score = f"{self.metric.replace('_', ' ')} {self.score.value:z.2f}"
        if self.muted is None or self.gain is None:
            return f"{score}, with no muted control (train one with {MUTE_KEY}=True)"
        return f"{score} against {self.muted.value:z.2f} muted, a gain of {_format_estimate(self.gain)}"

    def _format_shared_view(self) -> str:
        if self.shared_view is None:
            if not self.supports_shared_view:
                return "this environment has no shared view"
            return f"no shared-view control (train one with {SHARED_VIEW_KEY}=True {MUTE_KEY}=True)"
        name = "the shared view" if self.is_shared_view_muted else "the unmuted shared view"
        if self.shared_view_gain is None:
            return f"{self.shared_view.value:z.2f} with {name}"
        gain = _format_estimate(self.shared_view_gain)
        if self.recovered_fraction is None:
            return f"{name}'s gain of {gain} is not clearly above 0, so no fraction of it is given"
        return f"that is {_format_estimate(self.recovered_fraction, 'z.0%')} of {name}'s gain of {gain}"

    def _format_bits(self) -> str:
        costs = []
        if self.bits_per_sender is not None:
            costs.append(f"{self.bits_per_sender:,.0f} bits per sender and step")
        if self.bits_per_step is not None:
            costs.append(f"{self.bits_per_step:,.0f} bits per step on all links")
        return ", ".join(costs)

    def _format_basis(self) -> str:
        """Return the sentences, each after a space, that say what the intervals cover and how the controls arose."""
        if self.gain is None:
            return ""
        seed_counts = self.list_seed_counts()
        sentences = []
        if self.gain.low is None:
            sentences.append(f"An interval needs at least 2 {self.interval_over} of the method and of its control.")
        elif self.interval_over == "episodes":
            sentences.append("95% intervals over episodes, not seeds.")
        elif min(seed_counts) == max(seed_counts):
            sentences.append(f"95% intervals over {seed_counts[0]} seeds.")
        else:
            sentences.append(f"95% intervals over {min(seed_counts)} to {max(seed_counts)} seeds.")
        if self.controls == "evaluation only":
            sentences.append(f"This shows only dependence on messages: also pass a run trained with {MUTE_KEY}=True.")
        return "".join(f" {sentence}" for sentence in sentences)


def _format_estimate(estimate: Estimate, number_format: str = "z.2f") -> str:
    if estimate.low is None:
        return f"{estimate.value:{number_format}}"
    return f"{estimate.value:{number_format}} [{estimate.low:{number_format}}, {estimate.high:{number_format}}]"
