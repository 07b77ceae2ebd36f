"""Build the training, validation and test sets of an experiment's runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress
from polypsight.datasets.grouping import Group, group_related_frames, list_groups, read_signatures
from polypsight.datasets.sample import SPLITS, Sample
from polypsight.datasets.splitting import assign_splits, split_groups
from polypsight.experiments.config import RunConfig, TestSetConfig
from polypsight.training.splits import Splits


@dataclass
class SplitBuilder:
    """Splits `samples` in `ratios` by frame, as the papers do, unless `group_by_video`."""

    samples: dict[str, list[Sample]]  # by dataset
    ratios: tuple[int, int, int]
    group_by_video: bool
    progress: Progress
    _groups: dict[str, list[Group]] = field(default_factory=dict)

    def describe_missing_data(self, run: RunConfig, test: TestSetConfig) -> str | None:
        """Return what `run` and `test` need but `samples` lacks, or None."""
        if missing := [name for name in (*run.train, test.dataset) if name not in self.samples]:
            return " and ".join(dict.fromkeys(missing))
        for name in run.train if run.split == "given" else ():
            if len({sample.split == "test" for sample in self.samples[name]}) < 2:
                return f"{name} divided into training and test frames"
        if not _filter_sequences(self.samples[test.dataset], test):
            return f"the sequences of {test.dataset} that it names"
        return None

    def build_training_splits(self, run: RunConfig, seed: int) -> Splits:
        """Unless the split is `random`, the validation set is a subset of the training set."""
        train, val = [], []
        for name in run.train:
            samples = self._assign_splits(run, name, seed)
            train_samples = [sample for sample in samples if sample.split == "train"]
            train += train_samples
            if run.split == "random":
                val += [sample for sample in samples if sample.split == "val"]
            else:
                val += train_samples[:: round(sum(self.ratios) / self.ratios[1])]
        return Splits(train, val, [])

    def build_test_set(self, run: RunConfig, test: TestSetConfig, seed: int) -> list[Sample]:
        """Return the test split of a dataset that `run` trains on, or all of another dataset."""
        samples = self.samples[test.dataset]
        if test.dataset in run.train:
            samples = [s for s in self._assign_splits(run, test.dataset, seed) if s.split == "test"]
        if not (samples := _filter_sequences(samples, test)):
            raise InputError(f"{test.title}: none of the test frames is in its sequences")
        return samples

    def count_leaked_frames(self, run: RunConfig, test: TestSetConfig, seed: int) -> int:
        """Count test frames with a frame of the same video, or a near-duplicate, in training."""
        if test.dataset not in run.train:
            return 0
        samples = self._assign_splits(run, test.dataset, seed)
        test_samples = set(self.build_test_set(run, test, seed))
        return sum(
            sum(samples[index] in test_samples for index in group)
            for group in self._get_groups(test.dataset)
            if any(samples[index].split == "train" for index in group)
        )

    def _assign_splits(self, run: RunConfig, dataset: str, seed: int) -> list[Sample]:
        samples = self.samples[dataset]
        if run.split != "random":
            return [
                s if run.split == "given" and s.split == "test" else replace(s, split="train")
                for s in samples
            ]
        singletons = [[index] for index in range(len(samples))]
        groups = self._get_groups(dataset) if self.group_by_video else singletons
        partition = split_groups(samples, groups, self.ratios, seed)
        if not all(partition):
            raise InputError(
                f"{dataset}: too few separate frames or videos for {', '.join(SPLITS)}"
            )
        return assign_splits(samples, partition)

    def _get_groups(self, dataset: str) -> list[Group]:
        if dataset not in self._groups:
            signatures = read_signatures(self.samples[dataset], self.progress)
            self._groups[dataset] = list_groups(
                group_related_frames(self.samples[dataset], signatures)
            )
        return self._groups[dataset]


def _filter_sequences(samples: Sequence[Sample], test: TestSetConfig) -> list[Sample]:
    return [s for s in samples if test.sequences is None or test.sequences.search(s.sequence)]
