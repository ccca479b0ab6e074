"""Tunes one card, and collects the chosen configs for its profile."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import ninfer_cli
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.autotune.harness import Harness
from ninfer_cli.engine.autotune.plan import TuningPlan, TuningTarget
from ninfer_cli.engine.autotune.search import BucketResult, Search, SearchRules, TargetResult
from ninfer_cli.engine.autotune.timing import Clock
from ninfer_cli.engine.autotune.workloads import WorkloadSet
from ninfer_cli.gpu.device import Card, Device
from ninfer_cli.gpu.profile.entry import TunedConfigs, make_entry, stamp
from ninfer_cli.gpu.profile.file import as_text, new_document, save_configs
from ninfer_cli.ops.cuda.runtime.dispatch import DispatchTable, choice

PHASE = "Calibrating"


def as_table(configs: Mapping[str, TunedConfigs]) -> DispatchTable:
    return {key: tuned.rows for key, tuned in configs.items()}


def overlay(configs: Mapping[str, TunedConfigs], under: Mapping[str, TunedConfigs]) -> dict[str, TunedConfigs]:
    return {**under, **{key: tuned.over(under.get(key)) for key, tuned in configs.items()}}


def is_measured(target: TuningTarget, configs: Mapping[str, TunedConfigs]) -> bool:
    return target.key in configs and target.bucket <= configs[target.key].max_tokens


@dataclass
class Autotuner:
    """Configs are recorded bucket by bucket, so that an interrupted run can still be saved."""

    card: Card
    open_device: Callable[[], Device]
    rules: SearchRules
    clock: Clock = time.perf_counter
    results: list[BucketResult] = field(default_factory=list)
    configs: dict[str, TunedConfigs] = field(default_factory=dict)

    def measure(
        self, tuning: TuningPlan, targets: Sequence[TuningTarget], known: Mapping[str, TunedConfigs], progress: Progress
    ) -> None:
        """Tune `targets`, while other operations use the `known` configs. All memory is freed afterwards."""
        workload_sets: dict[WorkloadSet, list[TuningTarget]] = defaultdict(list)
        for target in targets:
            workload_sets[target.workload_set].append(target)
        done, total = 0, sum(len(target.candidates) for target in targets)

        def tried(target: TuningTarget) -> None:
            nonlocal done
            done += len(target.candidates)
            progress(PHASE, done, total, "candidates")

        with closing(self.open_device()) as device:
            harness = Harness(device, self.clock, tuning, targets, as_table(overlay(self.configs, known)), progress)
            search = Search(harness, self.rules)
            progress(PHASE, 0, total, "candidates")
            for bucket in workload_sets.values():
                result = search.settle(bucket, tried)
                self.results.append(result)
                for outcome in result.outcomes:
                    self._take(outcome, tuning.digests[outcome.target.key], known)

    def save(self, path: Path) -> None:
        save_configs(path, self.card, self.configs, stamp(ninfer_cli.__version__))

    def document(self) -> str:
        """The text of a profile that holds only this run's results."""
        return as_text(new_document([make_entry(self.card, self.configs, stamp(ninfer_cli.__version__))]))

    def _take(self, outcome: TargetResult, digest: str, known: Mapping[str, TunedConfigs]) -> None:
        """A profile has a row for every bucket up to its largest, so smaller buckets repeat the config in use."""
        target = outcome.target
        in_use = as_table(overlay(self.configs, known)).get(target.key, ())
        smaller = [(bucket, choice(in_use, bucket)) for bucket in target.operation.buckets if bucket < target.bucket]
        tuned = TunedConfigs(digest, (*smaller, (target.bucket, outcome.chosen)))
        self.configs[target.key] = tuned.over(self.configs.get(target.key))
