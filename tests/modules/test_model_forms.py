"""Models that are compiled, exported, pruned or edited in place, or that override `train`."""

import copy
import gc
import pickle
import weakref
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from toys import WrappedModel, compute_boundary_distances, create_linear_problem

import foveate
from foveate import PGD, Adaptive, FoveateError, Runner
from foveate.modules.outputs import select_scores


def export_with_batch_dimension(model, images, dimension):
    return torch.export.export(model, (images[:6],), dynamic_shapes=({0: dimension},))


def add_cond(model, after=lambda logits: logits):
    return WrappedModel(
        lambda x: torch.cond(x.amax() < 2, lambda y: after(model(y)), lambda y: -model(y), (x,))
    )


def add_while_loop(model):
    def halve_twice(images):
        start = torch.tensor(0), 4 * images
        return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, x / 2), start)[1]

    return WrappedModel(model, before=halve_twice)


def compile_fullgraph(model):
    return torch.compile(model, fullgraph=True, backend="eager")


def apply_identity_pruning(model):
    prune.identity(model.requires_grad_()[1], "weight")
    return model


Dim = torch.export.Dim
FORMS = {
    "bounded batch": lambda model, x: export_with_batch_dimension(model, x, Dim("batch", max=7)),
    "minimum batch": lambda model, x: export_with_batch_dimension(model, x, Dim("batch", min=5)),
    "multiples of three": lambda model, x: export_with_batch_dimension(
        model, x, 3 * Dim("third", max=4)
    ),
    "cond": lambda model, x: add_cond(model),
    "softmax in cond": lambda model, x: add_cond(model, lambda z: (1e4 * z).softmax(1)),
    "while_loop": lambda model, x: add_while_loop(model),
    "fullgraph": lambda model, x: compile_fullgraph(model),
    "fullgraph softmax": lambda model, x: compile_fullgraph(nn.Sequential(model, nn.Softmax(1))),
    "fullgraph function": lambda model, x: compile_fullgraph(lambda images: model(images)),
    "pruned": lambda model, x: apply_identity_pruning(model),
    "features first": lambda model, x: WrappedModel(
        model, after=lambda z: {"features": -z, "out": z}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reaches_the_linear_optimum(form):
    model, images, labels = create_linear_problem(count=16)
    distance = compute_boundary_distances(model, images, labels, "linf")
    eps = float(distance.sort().values[7:9].mean())
    result = Adaptive(eps, effort="quick")(FORMS[form](model, images), images, labels)
    assert torch.equal(result.fooled, distance < eps)
    assert not result.failed_checks


def test_pruned_model_gets_an_optimized_copy():
    model, images, _ = create_linear_problem()
    assert Runner(apply_identity_pruning(model), images).optimizations.folded


def test_scores_are_selected_by_name_or_rejected():
    scores, other = torch.rand(2, 4, 3)
    for output in (
        {"embedding": other, "prediction": scores},
        {"loss": other.sum(), "map": other[..., None].expand(4, 3, 3), "y": scores},
        namedtuple("Output", "features logits")(other, scores),
        ({"Logits": scores}, other),
    ):
        assert select_scores(output) is scores
    with pytest.raises(FoveateError, match="'age', 'breed'"):
        select_scores({"age": other, "breed": scores})


class OptionalSigmoid(WrappedModel):
    has_sigmoid = False

    def forward(self, images):
        logits = super().forward(images)
        return logits.sigmoid() if self.has_sigmoid else logits


EDITS = {
    "append": lambda model: model.network.append(nn.Sigmoid()),
    "hook": lambda model: model.register_forward_hook(lambda *call: call[2].sigmoid()),
    "attribute": lambda model: setattr(model, "has_sigmoid", True),
}


@pytest.mark.parametrize("edit", EDITS)
def test_model_edited_in_place_is_analyzed_again(edit):
    network, images, labels = create_linear_problem()
    network[1].weight *= 1e4
    network[1].bias *= 1e4
    model = OptionalSigmoid(network)
    assert PGD(0.1)(model, images, labels).fooled.all()
    EDITS[edit](model)
    result, expected = (PGD(0.1)(m, images, labels) for m in (model, copy.deepcopy(model)))
    assert result.fooled.all()
    assert torch.equal(result.margins, expected.margins)


@pytest.mark.parametrize("edit", EDITS)
def test_deployed_model_detects_an_edit(edit):
    network, images, _ = create_linear_problem(classes=1)
    model = foveate.Foveated(OptionalSigmoid(network), foveate.TenCrop())
    model(images)
    EDITS[edit](model.model)
    torch.testing.assert_close(model(images), copy.deepcopy(model)(images))


def test_deployed_model_detects_a_replaced_function():
    network, images, _ = create_linear_problem(classes=1)
    model = foveate.Foveated(WrappedModel(network), foveate.TenCrop())
    model(images)
    model.model.after = torch.sigmoid
    torch.testing.assert_close(model(images), copy.deepcopy(model)(images))


def test_validation_resets_the_analysis_in_every_wrapper():
    network, images, _ = create_linear_problem(classes=1)
    heads = [nn.Identity()]  # no signature shows an edit to this list
    model = foveate.Foveated(WrappedModel(network, after=lambda z: heads[0](z)), foveate.TenCrop())
    model(images)
    heads[0] = nn.Sigmoid()
    Runner(model.model, images)
    torch.testing.assert_close(model(images), copy.deepcopy(model)(images))


def test_wrappers_share_an_analysis_and_do_not_keep_the_network_alive():
    linear, images, _ = create_linear_problem(classes=1)
    batch_sizes = []

    def require_two_images(x):
        batch_sizes.append(len(x))
        return x + 0 * x[1]

    network = WrappedModel(linear, before=require_two_images, after=lambda z: z.clamp(0, 1))
    first = foveate.Foveated(network, foveate.CenterCrop())
    first(images[:1])
    batch_sizes.clear()
    foveate.Foveated(network, foveate.SaliencyCrop(fixations=1))(images[:1])
    assert batch_sizes == [2, 2]  # saliency and the view, each on a duplicated image
    reference, first.model = weakref.ref(network), linear
    del network
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("foveation", [foveate.TenCrop(), foveate.SaliencyCrop()], ids=str)
def test_output_analysis_runs_once_for_a_deployed_model(foveation):
    network, images, _ = create_linear_problem()
    batch_sizes = []
    probability = WrappedModel(
        network,
        before=lambda x: batch_sizes.append(len(x)) or x,
        after=lambda z: z[:, :1].clamp(0, 1),
    )
    model = foveate.Foveated(probability, foveation)
    expected = model(foveate.Batch.of(images).seeded(0))
    batch_sizes.clear()
    model(images)
    assert len(batch_sizes) == 1 + foveation.needs_saliency
    torch.testing.assert_close(copy.deepcopy(model)(foveate.Batch.of(images).seeded(0)), expected)


def test_foveated_model_can_be_pickled_after_a_forward_pass():
    network, images, _ = create_linear_problem()
    model = foveate.Foveated(network, foveate.TenCrop())
    expected = model(images)
    assert torch.equal(pickle.loads(pickle.dumps(model))(images), expected)


class Lora(nn.Linear):
    """Merges its adapter for evaluation, as loralib does."""

    is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += -self.adapter if mode else self.adapter
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, features):
        return super().forward(features) + (not self.is_merged) * features @ self.adapter.T


class TrainOverride(WrappedModel):
    def train(self, *arguments, **options):
        raise AssertionError("train() was called.")


def test_train_override_is_never_called(tmp_path):
    _, images, _ = create_linear_problem(count=4)
    layer = Lora(108, 3)
    layer.adapter = nn.Parameter(torch.randn(3, 108))
    model, weight = TrainOverride(nn.Sequential(nn.Flatten(), layer)), layer.weight.clone()
    labels = model(images).argmax(1)
    assert PGD(0.5)(model, images, labels).fooled.all()
    foveate.audit((images, labels), model, foveations="none", eps=0.5, out=tmp_path, minimal=False)
    predictions = foveate.predict(images, model)
    assert [prediction.top[0].index for prediction in predictions] == labels.tolist()
    assert torch.equal(layer.weight, weight)
    assert not layer.is_merged
    assert all(module.training for module in model.modules())


class CachingLinear(nn.Linear):
    """Caches a function of its weights in evaluation mode, until `train` clears that."""

    def train(self, mode=True):
        self.cache = {}
        return super().train(mode)

    def forward(self, features):
        weight = 2 * self.weight
        return features @ (weight if self.training else self.cache.setdefault(0, weight.data)).T


def test_eval_mode_cache_is_cleared_after_an_attack():
    layer = CachingLinear(4, 3).train()
    PGD(0.1, steps=1)(nn.Sequential(nn.Flatten(), layer), torch.rand(2, 1, 2, 2), [0, 1])
    assert not layer.cache


class MonteCarlo(WrappedModel):
    def train(self, mode=True):
        super().train(mode)
        self.dropout.train()
        return self


def test_only_monte_carlo_dropout_stays_active():
    network, images, _ = create_linear_problem()
    deterministic, monte_carlo = (
        model_class(network, before=nn.Dropout()) for model_class in (WrappedModel, MonteCarlo)
    )
    monte_carlo.dropout = monte_carlo.before
    assert not Runner(deterministic, images).is_random
    with pytest.raises(FoveateError, match=r"Call model\.eval\(\) first"):
        Runner(monte_carlo, images)
    assert Runner(monte_carlo.eval(), images).is_random
    assert Runner(nn.Sequential(nn.Identity(), monte_carlo), images).is_random
