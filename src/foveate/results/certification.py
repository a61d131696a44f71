"""`Certification`: the certified accuracy of a `certify` run, and what its certificates cover."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import pandas as pd
from torch import nn

from foveate.core.errors import FoveateError, require
from foveate.data.base import Data
from foveate.data.batch import Batch
from foveate.data.dataset import Dataset
from foveate.foveations import Framing
from foveate.models.classifier import configure_preprocessing
from foveate.results.audit import Audit
from foveate.results.formatting import build_table, format_accuracies, format_accuracy, format_count
from foveate.results.stored_rows import ROW_KEYS, read_problems
from foveate.runs.directory import RunDirectory


class CertificateViolationError(FoveateError):
    """An attack fooled an image that was certified."""


@dataclass(frozen=True, repr=False)
class Certification(Audit):
    """The result of `certify`: an `Audit` whose `certified` rows are lower bounds.

    Attributes:
        model: The certified `PatchProof` or `Smoothed`; None if the run was read from disk.
    """

    robust_attacker: ClassVar[str] = "certified"

    model: nn.Module | None = None

    @classmethod
    def from_run_directory(
        cls, run_directory: RunDirectory, max_attempts: float = math.inf
    ) -> Self:
        path, settings = run_directory.path, run_directory.settings
        require(run_directory.kind == "certify", f"{path} holds no certificates.")
        results = run_directory.read_table("certify", "results")
        require(len(results), f"{path} holds no results yet.")
        if len(attacked := run_directory.read_table("attack", "results")):
            _verify_certificates(results, attacked, settings["certificate"].get("alpha"))
            clean = results[(results.attacker == "clean") & (results.foveation != "none")]
            was_correct = attacked.file.map(clean.set_index("file").accuracy)
            attacked = attacked.assign(accuracy=attacked.accuracy * was_correct)
            results = pd.concat([results, attacked])
        results = results.sort_values(ROW_KEYS, ignore_index=True)
        signs = results.reindex(columns=["signs"]).signs.astype("string").fillna("").astype(str)
        results = results.assign(top_k=settings["top_k"], draws=1, status="", signs=signs)
        problems = read_problems(run_directory, "certify")
        return cls(path, run_directory.record, results, problems, pd.DataFrame())

    @property
    def name(self) -> str:
        """The certified model's name in `rows`: `patch-proof` or `smoothed`."""
        return str(self.settings["foveations"][-1])

    @cached_property
    def attacked(self) -> list[str]:
        """The names of the images that were also attacked."""
        return sorted(set(self.results.file[self.results.attacker == "adaptive"]))

    @property
    def passes(self) -> float:
        """The mean number of forward passes of the base classifier for one certificate."""
        return float(self.results.groupby("file").passes.max().mean())

    @property
    def expression(self) -> str:
        """Python that builds the certified model from foveate's names and a network `model`."""
        settings, base = self.settings["certificate"], self.record.get("model_within", "model")
        if self.settings["norm"] != "patch":
            return f"Smoothed({base}, sigma={settings['sigma']:g}, alpha={settings['alpha']:g})"
        arguments = {"patch": self.settings["eps"][0], "top_k": self.settings["top_k"]}
        arguments |= self.record.get("fitted", settings)
        arguments.setdefault("max_passes", None)  # runs before release 0.4.0 had no limit
        keywords = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        return f"PatchProof({base}, {keywords})"

    def read_images(self, data: Data) -> Batch:
        """Return the images in `data`, preprocessed as this run certified them.

        Raises:
            FoveateError: If a file cannot be read, since the batch would not align with `data`.
        """
        model = self.settings["model"]
        framing = {item.name: model[item.name] for item in fields(Framing) if item.name in model}
        framing["size"] = tuple(framing["size"])
        dataset = configure_preprocessing(
            Dataset.open(data),
            Framing(**framing),
            size=self.settings["size"],
            channels=model["channels"],
            longest_side=self.settings["longest_side"],
        )
        chunk = dataset.first_images(len(dataset))
        skipped = [f"{item.file}: {item.reason}" for item in chunk.problems if item.skipped]
        require(not skipped, f"Unreadable files in data: {len(skipped)}. {'; '.join(skipped[:5])}.")
        assert chunk.images is not None
        return chunk.images

    def table(self) -> pd.DataFrame:
        """Return clean, certified and attacked accuracy as text, with a row for each budget."""
        is_subset = len(self.attacked) < self.image_count
        count = f" ({format_count(len(self.attacked))})" if is_subset else ""
        headings = {"certified": "certified: at least", "adaptive": f"attacked{count}: at most"}
        clean = format_accuracy(self.get_rows(self.name, "clean")[0])
        cells = [(self.budget(eps), "clean", clean) for eps in self.settings["eps"]]
        for attacker, heading in headings.items():
            for row in self.get_rows(self.name, attacker):
                cells.append((self.budget(row["eps"]), heading, format_accuracy(row)))
        return build_table(cells, "budget")

    def _describe_findings(self) -> Iterator[str]:
        clean, undefended = (self.get_rows(name, "clean")[0] for name in (self.name, "none"))
        yield (
            f"The certified {self.metric}, a lower bound, is "
            f"{format_accuracies(self.get_rows(self.name, 'certified'))} (clean: "
            f"{clean['accuracy']:.1%}; undefended and clean: {undefended['accuracy']:.1%})."
        )
        yield f"A certificate took {self.passes:,.0f} forward passes on average."
        if self.attacked:
            images = format_count(len(self.attacked), "attacked image")
            yield (
                f"On the {images}, an adaptive attack leaves at most "
                f"{format_accuracies(self.get_rows(self.name, 'adaptive'))}, and fooled none that "
                "was certified."
            )

    @property
    def proof(self) -> list[str]:
        """Sentences that state what a certificate covers, and what it does not."""
        settings, top_k = self.settings["certificate"], self.settings["top_k"]
        if self.settings["norm"] == "patch":
            side = f"{self.settings['eps'][0]:g}"
            rank = "the top prediction" if top_k == 1 else f"among the top {top_k} predictions"
            sentences = [
                f"On a certified image the label remains {rank} for any content of one "
                f"axis-aligned square of up to {side} x {side} px, with a margin for rounding.",
                "The certificate does not cover a larger, rotated or second patch, or any change "
                "outside the patch.",
                f"It applies to {self.expression}, not to the base classifier.",
            ]
            if fitted_count := self.record.get("fitted_images"):
                images = format_count(fitted_count, "other image")
                sentences.append(f"Those settings were fitted to {images}.")
        else:
            sentences = [
                "On a certified image the label remains the majority class under Gaussian noise of "
                f"sigma {settings['sigma']:g}, for every perturbation within the radius. Each "
                f"certificate is wrong with a probability of at most {settings['alpha']:g}, "
                "assuming that the pseudo-random float32 noise is Gaussian.",
                f"It applies to the predict method of {self.expression}, not to the base "
                "classifier or to a vote over a few samples. An abstention counts as an error.",
            ]
        if size := self.settings["size"]:
            sentences.append(
                f"A certificate applies to the image as preprocessed to {size} x {size} px "
                "(Certification.read_images), not to that image at any other size."
            )
        return sentences

    @property
    def notes(self) -> list[str]:
        """The sentences of `Audit.notes`, with `proof` after the threat model."""
        threat, *others, protocol = super().notes
        if not self.attacked:
            protocol = "No image was attacked. Set --attack-first for an upper bound."
        elif len(self.attacked) < self.image_count:
            rows = self.results.query("attacker == 'certified' and file in @self.attacked")
            means = rows.groupby("eps", as_index=False).accuracy.mean()
            figures = format_accuracies(means.assign(norm=self.settings["norm"]).to_dict("records"))
            others.append(f"Certified accuracy on the attacked images alone: {figures}.")
        return [threat, *self.proof, *others, protocol]

    def summary(self) -> dict[str, Any]:
        """Return the content of `summary.json`: that of an audit, and the certificates' details."""
        return super().summary() | {
            "passes": self.passes,
            "attacked_images": len(self.attacked),
            "certified_model": self.expression,
            "fitted": self.record.get("fitted"),
        }


def _verify_certificates(
    results: pd.DataFrame, attacked: pd.DataFrame, alpha: float | None
) -> None:
    certified = results[(results.attacker == "certified") & (results.accuracy > 0)]
    if len(violations := certified.merge(attacked[attacked.accuracy == 0], on=["file", "eps"])):
        chance = f" By chance, 1 image in {1 / alpha:,.0f} can be miscertified." if alpha else ""
        raise CertificateViolationError(
            f"An attack fooled {violations.file.nunique()} of the certified images, such as "
            f"{violations.file[0]}, so this run gives no figures. Either the model has undetected "
            f"randomness or state, or foveate has a bug; please report it.{chance}"
        )
