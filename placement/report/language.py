"""What the report says of a language model: its tokens a second, and where its layers and cache are."""

from dataclasses import dataclass
from functools import lru_cache

from placement.envs.costs.serving import Prediction, predict
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.model import Serving
from placement.graphs.support.text import format_seconds
from placement.language.planning import fill_in_order
from placement.report.timeline import EventTimeline


@dataclass(frozen=True)
class LanguageSummary:
    serving: Serving
    plan: Prediction
    in_order: Prediction | None  # of filling the devices in order; None if that does not fit
    layers: list[tuple[str, list[tuple[int, str]]]]  # a title, and the number and kind of each of its ops

    def tokens_a_second(self, prediction: Prediction) -> str:
        rate = self.serving.batch / prediction.token_seconds
        return f"{rate:,.{2 if rate < 10 else 1}f}"

    def verdict(self) -> str:
        if self.in_order is None:
            against = "Filling the devices in order with whole layers does not fit"
        elif self.in_order.holds == self.plan.holds:
            against = "Filling the devices in order gives the same plan"
        else:
            against = f"Filling the devices in order would give {self._speeds(self.in_order)}"
        return f"This plan gives {self._speeds(self.plan)} (predicted). {against}."

    def _speeds(self, prediction: Prediction) -> str:
        first = format_seconds(prediction.first_token_seconds)
        return f"{self.tokens_a_second(prediction)} tokens a second, and the first token in {first}"


@lru_cache(maxsize=1)
def summarise_language(timeline: EventTimeline) -> LanguageSummary | None:
    """None for any other kind of model."""
    problem, graph = timeline.problem, timeline.problem.graph
    if not isinstance(graph, LanguageGraph):
        return None
    layers: dict[str, list[tuple[int, str]]] = {}
    for op, block in enumerate(graph.model.blocks):
        title = block.kind if block.layer is None else str(block.layer)
        layers.setdefault(title, []).append((op, block.kind))
    plan = predict(problem, timeline.schedule.plan)
    return LanguageSummary(graph.serving, plan, fill_in_order(problem), list(layers.items()))
