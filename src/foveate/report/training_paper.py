"""The `paper/` directory of a `train` run."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from foveate.models.checkpoint import Checkpoint
from foveate.report.markup import format_citation as cite
from foveate.report.methods import cite_defence
from foveate.report.paper import write_paper
from foveate.report.plotting import Plot, create_figure, get_color
from foveate.results.formatting import format_budget, format_count, format_list
from foveate.runs.directory import RunDirectory


def write_training_paper(run_directory: RunDirectory) -> Path:
    """Write the history, the learning curves and the methods. Return the path of `paper/`."""
    checkpoint = Checkpoint.from_path(run_directory.path)
    history = pd.DataFrame(checkpoint.history).set_index("epoch").drop(columns="seconds")
    history[["train_accuracy", "validation_accuracy"]] *= 100
    table = pd.DataFrame(index=history.index)
    figure, grid = create_figure(1, 1)
    for index, split in enumerate(("train", "validation")):
        accuracy = history[f"{split}_accuracy"]
        table[f"{split} loss"] = history[f"{split}_loss"].map("{:.3f}".format)
        table[f"{split} accuracy (%)"] = accuracy.map("{:.1f}".format)
        grid[0, 0].plot(accuracy, ".-", color=get_color(index), label=split, clip_on=False)
    grid[0, 0].set(xlabel="epoch", ylabel="top-1 accuracy (%)", ylim=(0, 100))
    grid[0, 0].locator_params("x", integer=True, min_n_ticks=1)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    methods = " ".join(_describe_training(run_directory.record, checkpoint))
    tables, plots = {"history": table}, {"accuracy": Plot(figure)}
    return write_paper(run_directory, tables, plots, methods, {"history": history.reset_index()})


def _describe_training(record: Mapping[str, Any], checkpoint: Checkpoint) -> Iterator[str]:
    settings, epoch_count = record["settings"], len(checkpoint.history)
    width = f" at {settings['width']:g} times its width" if settings["width"] != 1 else ""
    batch_size = format_count(settings["batch_size"])
    planned = f" of {settings['epochs']}" if epoch_count < settings["epochs"] else ""
    yield (
        f"We trained {settings['model']}{width} from "
        f"{'pretrained' if settings['pretrained'] else 'random'} weights on "
        f"{len(checkpoint.classes)} classes with foveate {record['versions']['foveate']} "
        f"{cite('foveate')} (epochs: {epoch_count}{planned}; seed {settings['seed']}). We "
        f"minimised cross-entropy by SGD, with batches of up to {batch_size}, "
        f"momentum {settings['momentum']:g} and weight decay {settings['weight_decay']:g}."
    )
    if settings["schedule"] == "cosine":
        schedule = " at its base, with a linear warm-up and cosine decay"
    else:
        halvings = format_list(f"after epoch {epoch}" for epoch in (15, 30) if epoch < epoch_count)
        schedule = f", halved {halvings}" if halvings else ""
    yield f"The learning rate was {settings['learning_rate']:g}{schedule}."
    if settings["augment"]:
        yield "Training images were augmented with random crops and horizontal flips."
    if (texture := settings["texture"]) != "none":
        control = "" if texture == "ftt" else f"the '{texture}' control of "
        yield (
            f"The network contained {control}the foveated texture transform "
            f"{cite('gant2021evaluating')}, with scale {settings['texture_scale']:g} and strength "
            f"{settings['texture_strength']:g}."
        )
    if settings["foveation"] != "none":
        yield f"It was trained and validated behind {cite_defence(settings['foveation'])}."
    if sigma := settings.get("sigma"):
        yield f"Gaussian noise of sigma {sigma:g} was added in training and in validation."
    if eps := settings["adversarial_eps"]:
        yield (
            f"We used adversarial training {cite('madry2018towards')}, with "
            f"{settings['adversarial_steps']}-step PGD from a random start at an L-infinity budget "
            f"of {format_budget(eps)}. Training loss and accuracy are on those examples."
        )
    if weight := settings.get("agreement"):
        yield (
            f"A consistency loss {cite('jeong2020consistency')} between two samples of the model's "
            f"randomness was added with weight {weight:g}, and is not in the reported loss."
        )
    accuracy = checkpoint.history[-1]["validation_accuracy"]
    yield f"The final top-1 validation accuracy, without any attack, was {accuracy:.1%}."
    yield "That is not robust accuracy, which foveate audit measures under adaptive attack."
