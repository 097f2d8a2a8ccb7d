"""The base class of the data modules: labels, exclusion of samples, and loaders."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal
from unicodedata import normalize

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Subset

from otk.data.image_batches import Images
from otk.data.images import Preprocessing
from otk.data.manifests import read_samples, read_subject_manifest, read_table
from otk.data.workers import create_loader
from otk.errors import OTKError, create_unknown_name_error
from otk.utilities.devices import CPU

Split = Literal["train", "val", "test"]
SampleList = list[tuple[Any, str]]
"""Images or texts, each with its class name."""


class LabelledData(LightningDataModule):
    """Base class of the data modules. Implement `list_samples` and, for items other than images, `create_dataset`."""

    labels_may_be_indices: ClassVar[bool] = False
    """Whether labels that are no class names are taken as indices into `classes`."""

    def __init__(
        self,
        root: Path = Path("data"),
        batch_size: int = 128,
        num_workers: int = 0,
        augment: bool = False,
        exclude: Sequence[str | int] = (),
        exclude_samples: Sequence[Path] = (),
        superclasses: Path | None = None,
        manifest: Path | None = None,
    ) -> None:
        """Configure the data module. No samples are read until they are used.

        Args:
            root: The data directory.
            batch_size: Samples per batch, in each process.
            num_workers: Number of DataLoader worker processes. Without any, images are decoded in threads.
            augment: Randomly translate, rotate and flip training images. Has no effect on text.
            exclude: Classes, or groups within a superclass, to exclude from training. The model keeps their outputs.
            exclude_samples: Images, directories or lists of files to exclude from training.
            superclasses: A CSV file with the columns class and superclass. Superclasses then become the labels.
            manifest: CSV or JSON Lines with the columns file and subject, which says whom each image belongs to.
        """
        super().__init__()
        self.root, self.batch_size, self.num_workers, self.augment = Path(root), batch_size, num_workers, augment
        self.exclude, self.exclude_samples = [str(name) for name in exclude], [Path(p) for p in exclude_samples]
        self.preprocessing, self.manifest = Preprocessing(), Path(manifest) if manifest else None
        self.superclass_by_class: dict[str, str] = {}
        if superclasses is not None:
            rows = read_table(Path(superclasses), {"class": ["class"], "superclass": ["superclass"]})
            self.superclass_by_class = {row["class"]: row["superclass"] for row in rows}
        self._samples_by_split: dict[Split, SampleList] = {}
        self._pixel_caches: dict[Split, Any] = {}

    def list_samples(self, split: Split) -> SampleList:
        """List the samples of `split`. The list is empty if the dataset has no such split."""
        raise NotImplementedError

    @cached_property
    def classes(self) -> list[str]:
        """The class names in label order: sorted, unless set to a model's own order."""
        return sorted({self._get_class_name(name) for _, name in self._all_train_samples})

    def create_dataset(self, items: Sequence[Any], labels: Sequence[int]) -> Any:
        """Create a dataset from items of `list_samples` and their class indices."""
        return Images(items, labels, self.classes, self.preprocessing)

    def dataset(self, split: Split) -> Any:
        """Return a split without augmentation. The training split omits `exclude` and `exclude_samples`."""
        samples = self._get_samples(split)
        # macOS stores directory names in NFD.
        label_by_name = {normalize("NFC", name): index for index, name in enumerate(self.classes)}
        names = [normalize("NFC", self._get_class_name(name)) for _, name in samples]
        if not (set(names) & set(label_by_name)) and self.labels_may_be_indices:
            label_by_name = {str(index): index for index in range(len(self.classes))}
        for name in set(names) - set(label_by_name):
            raise create_unknown_name_error(f"class in the {split} data:", name, label_by_name)
        items = [item for item, _ in samples]
        dataset = self.create_dataset(items, [label_by_name[name] for name in names])
        if hasattr(dataset, "sample_ids"):
            ids, subjects = (values if any(values) else None for values in self.identify_samples(items))
            dataset = replace(dataset, sample_ids=ids, sample_subjects=subjects)
        if isinstance(dataset, Images):
            dataset = replace(dataset, cache=self._pixel_caches.get(split))
            self._pixel_caches[split] = dataset.cache
        return dataset

    def identify_samples(self, items: Sequence[Any]) -> tuple[list[str | None], list[str | None]]:
        """Return the id and the subject of each item. An image's id is its path relative to `root`."""
        prefix = "" if self.root == Path() else f"{self.root.as_posix().rstrip('/')}/"
        ids = [item.as_posix().removeprefix(prefix) if isinstance(item, Path) else None for item in items]
        if not self.manifest:
            return ids, []
        return ids, [self._subject_by_path.get(item.resolve()) if isinstance(item, Path) else None for item in items]

    def find_held_out_split(self) -> Split | None:
        """Return val or else test, unless that consists of training samples."""
        train_items = {item for item, _ in self._all_train_samples if isinstance(item, Path | str)}
        for split in ("val", "test"):
            if any(not isinstance(item, Path | str) or item not in train_items for item, _ in self._get_samples(split)):
                return split
        return None

    def find_indices(self, names: Sequence[str], files: Sequence[Path] = (), split: Split = "train") -> list[int]:
        """Return the indices in `dataset(split)` of the classes or groups in `names`, and of `files`."""
        return self._select_indices(self._get_samples(split), names, files)

    @property
    def test_split(self) -> Split:
        """The split that is used for testing: test, or else val."""
        return "test" if self._get_samples("test") else "val"

    def train_dataloader(self) -> DataLoader[Any]:
        dataset = self.dataset("train")
        if self.augment and isinstance(dataset, Images):
            dataset = replace(dataset, augment=True)
        # BatchNorm cannot train on a last batch of one sample.
        drop_last = len(dataset) % self.batch_size == 1
        return self.create_loader(dataset, device=self._get_training_device(), shuffle=True, drop_last=drop_last)

    def val_dataloader(self) -> DataLoader[Any]:
        split: Split = "val" if self._get_samples("val") else "test"
        dataset = self.dataset(split)
        if self.exclude:  # excluded classes must not influence a reference model's schedule
            retained_indices = set(range(len(dataset))) - set(self.find_indices(self.exclude, split=split))
            dataset = Subset(dataset, sorted(retained_indices))
        return self.create_loader(dataset, device=self._get_training_device())

    def test_dataloader(self) -> DataLoader[Any]:
        return self.create_loader(self.dataset(self.test_split))

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()

    def create_loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        """Create a DataLoader with this module's settings. `options` are passed to it."""
        options |= {"num_workers": self.num_workers, "pin_memory": torch.cuda.is_available()}
        return create_loader(dataset, batch_size=self.batch_size, **options)

    def _get_training_device(self) -> torch.device:
        is_fitting = self.trainer is not None and self.trainer.state.fn == "fit" and not self.trainer.state.stopped
        return self.trainer.strategy.root_device if self.trainer and is_fitting else CPU

    def _get_samples(self, split: Split) -> SampleList:
        if split not in self._samples_by_split:
            samples = self._all_train_samples if split == "train" else self.list_samples(split)
            if split == "train" and (self.exclude or self.exclude_samples):
                excluded = set(self._select_indices(samples, self.exclude, read_samples(self.exclude_samples)))
                if not (samples := [sample for index, sample in enumerate(samples) if index not in excluded]):
                    raise OTKError("`exclude` and `exclude_samples` cover all of the training data.")
            self._samples_by_split[split] = samples
        return self._samples_by_split[split]

    @cached_property
    def _all_train_samples(self) -> SampleList:
        return self.list_samples("train")

    @cached_property
    def _subject_by_path(self) -> dict[Path, str]:
        assert self.manifest
        subjects = read_subject_manifest(self.manifest, self.root)
        if not any(isinstance(item, Path) and item.resolve() in subjects for item, _ in self._all_train_samples):
            raise OTKError(f"{self.manifest} lists none of the training images in {self.root}.")
        return subjects

    def _select_indices(self, samples: SampleList, names: Sequence[str], files: Sequence[Path]) -> list[int]:
        known_names = {name for _, name in self._all_train_samples} | set(self.classes)
        for name in set(names) - known_names:
            raise create_unknown_name_error("class or group", name, sorted(known_names))
        indices = {i for i, (_, name) in enumerate(samples) if name in names or self._get_class_name(name) in names}
        if files:
            index_by_path = {item.resolve(): i for i, (item, _) in enumerate(samples) if isinstance(item, Path)}
            for file in files:
                if file.resolve() not in index_by_path:
                    raise OTKError(f"{file} is not among the training images in {self.root}.")
                indices.add(index_by_path[file.resolve()])
        return sorted(indices)

    def _get_class_name(self, name: str) -> str:
        if self.superclass_by_class and name not in self.superclass_by_class:
            raise OTKError(f"The class {name!r} has no row in the `superclasses` table.")
        return self.superclass_by_class.get(name, name)
