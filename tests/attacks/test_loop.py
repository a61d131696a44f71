"""The attack loop: reads from the device, capture and replay, packing and resuming."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from toys import generate_tinted_images

import foveate
from foveate.attacks.loop import Loop
from foveate.attacks.patch import PatchPGD, PatchRandomSearch
from foveate.attacks.square import Square
from foveate.evaluation.goal import Goal
from foveate.execution.batching import BatchPolicy
from foveate.execution.capture import GraphCache
from foveate.foveations.parsing import get_foveation_classes, parse_foveation
from foveate.workflows.train.config import TrainingConfig
from foveate.workflows.train.trainer import TrainingAdversary

FOVEATIONS = [
    *sorted(get_foveation_classes()),
    "shrink:around=object",
    "retinal:at=fixed+noise",
    "peripheral-blur:at=salient,saliency=spectral",
    "random-crop+random-crop",
]
OBJECT_FOVEATIONS = {name for name in FOVEATIONS if parse_foveation(name).needs_boxes}
ATTACKS = {
    "pgd": foveate.PGD(0.03, steps=24, start="random"),
    "pgd-l2-wide": foveate.PGD(0.4, norm="l2", steps=24, widen=3, softness=0.3),
    "pgd-top-2": foveate.PGD(0.03, steps=24, top_k=2, step_size=0.004, stop_early=False),
    "pgd-bpda": foveate.PGD(0.03, steps=24, bpda=True),
    "patch": PatchPGD(3, norm="patch", steps=24),
    "patch-search": PatchRandomSearch(3, norm="patch", steps=24),
    "square": Square(0.03, steps=200),
    "l-bfgs": foveate.LBFGS(top_k=2, penalty=1),
    **{
        f"minimum-{norm}": foveate.MinimumNorm(norm=norm, steps=12) for norm in ("l1", "l2", "linf")
    },
}


class ReadCounter(TorchFunctionMode):
    """Counts the calls that would synchronise a GPU with the host."""

    NAMES = (
        "item tolist nonzero equal allclose unique cpu numpy masked_select bincount "
        "__bool__ __int__ __float__ __index__ __contains__"
    )
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_boolean_indexing = func.__name__ in ("__getitem__", "__setitem__") and any(
            getattr(index, "dtype", None) == torch.bool
            for index in (args[1] if isinstance(args[1], tuple) else [args[1]])
        )
        self.count += is_boolean_indexing or func.__name__ in self.NAMES.split()
        return func(*args, **kwargs or {})


def count_reads(function, *arguments):
    with ReadCounter() as counter:
        function(*arguments)
    return counter.count


class OperatorTape(TorchDispatchMode):
    """A CUDA graph's semantics on a CPU: it replays operators without the code that called them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_read = func.name() in ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
        if is_read or (func.name() == "aten::lift_fresh" and args[0].ndim):
            raise RuntimeError(f"{func} transfers data between the host and the device.")
        output = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, output))
        return output

    @torch.no_grad()
    def replay(self):
        values = {}
        for func, *inputs, output in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: values.get(id(t), t), inputs)
            outputs = zip(tree_leaves(output), tree_leaves(func(*args, **kwargs)), strict=True)
            values.update((id(old), new) for old, new in outputs)


def record_operators(procedure):
    with OperatorTape() as tape, ReadCounter() as counter:
        procedure()
    if counter.count:
        raise RuntimeError("The step reads from the device.")
    return tape.replay


def compare_with_replay(attack, model, images, labels):
    """Assert that graphs change no example and no pass count, and return their outcomes."""
    runners = [foveate.Runner(model, images, batch_size=8) for _ in range(2)]
    runners[1].graphs = GraphCache(record_operators, torch.device("cpu"))
    expected, actual = (attack(runner, images, labels) for runner in runners)
    assert torch.equal(*(foveate.Batch.wrap(result.images).pixels for result in (actual, expected)))
    assert actual.status == expected.status
    assert runners[1].pass_counts == runners[0].pass_counts
    return runners[1].graphs.outcomes


def create_foveated_problem(classifier, name):
    """Return a model, images of two sizes with one or two boxes, and the predicted labels."""
    pixels = generate_tinted_images(4, 0, (24, 30))[0]
    boxes = [torch.tensor([[2.0, 3, 15, 18], [0, 5, 20, 19]])[: 1 + i % 2] for i in range(4)]
    images = foveate.Batch.of([*pixels[:3], pixels[3, :, :20, :22]], boxes)
    model = foveate.Foveated(classifier, parse_foveation(name)) if name else classifier
    images = images if name else foveate.Batch.of(pixels)
    return model, images, model(images.seeded(0)).argmax(1)


@pytest.mark.parametrize("stop_early", [False, True])
@pytest.mark.parametrize("name", [None, *FOVEATIONS])
def test_forty_pgd_steps_read_at_most_eight_times(classifier, name, stop_early):
    model, images, labels = create_foveated_problem(classifier, name)
    judge = foveate.Judge(foveate.Runner(model, images), images, Goal(labels), foveate.Linf(1e-6))
    attack = foveate.PGD(steps=40, stop_early=stop_early, softness=0.1)
    replace(attack, steps=1).search(judge, judge.everyone())  # builds the optimised model
    loop = Loop(attack, judge, judge.goal)
    states = [loop._create_state(judge.everyone(), "keep")]
    reads = count_reads(loop._run_segments, states, [])
    assert reads == (7 if stop_early else 1) + (name in OBJECT_FOVEATIONS)


@pytest.mark.parametrize("name", FOVEATIONS)
def test_foveated_prediction_reads_nothing(classifier, name):
    model, images, _ = create_foveated_problem(classifier, name)
    assert count_reads(model, images.seeded(0)) == 0


@pytest.mark.parametrize("name", FOVEATIONS)
def test_known_box_limits_give_the_views_of_measured_ones(classifier, name):
    model, images, _ = create_foveated_problem(classifier, name)
    images = images.seeded(0)
    expected = model.views(images, model.draw(images)).pixels
    torch.testing.assert_close(model.views(images).pixels, expected)


def test_box_limits_follow_an_edit_in_place(classifier):
    model, images, _ = create_foveated_problem(classifier, "object-crop")
    images.boxes[0, 1] = torch.tensor([-40.0, -40, 90, 90])
    expected = model(replace(images, boxes=images.boxes.clone()))
    assert torch.equal(model(images), expected)


@pytest.mark.parametrize("name", ATTACKS)
def test_replay_gives_the_eager_result(trained_problem, name):
    network, images, labels = trained_problem
    outcomes = compare_with_replay(ATTACKS[name], network, images[:12], labels[:12])
    assert outcomes.keys() == {"captured"}


@pytest.mark.parametrize("name", sorted(set(FOVEATIONS) - OBJECT_FOVEATIONS))
def test_steps_are_captured_behind_a_foveation(classifier, name):
    attack = foveate.PGD(0.01, steps=12, stop_early=False)
    outcomes = compare_with_replay(attack, *create_foveated_problem(classifier, name))
    assert outcomes == {"captured": 1}


def test_ensemble_is_replayed_with_padded_batches(trained_problem):
    network, images, labels = trained_problem
    images, labels, attack = images[:11], labels[:11], foveate.Adaptive(0.03, effort="quick")
    runner = foveate.Runner(network, images)
    expected = attack(runner, images, labels)
    runner.batch_policy = BatchPolicy.from_device(torch.device("cuda"))
    runner.graphs = GraphCache(record_operators, runner.device)
    assert attack(runner, images, labels).status == expected.status
    assert runner.graphs.outcomes.keys() == {"captured"}


def test_one_graph_follows_the_weights_through_adversarial_training(trained_problem):
    network, images, labels = trained_problem
    network, config = copy.deepcopy(network), TrainingConfig(adversarial_eps=0.03)
    eager, captured = (TrainingAdversary(network, config) for _ in range(2))
    captured.runner = foveate.Runner(network, images, batch_size=8, live=True)
    captured.runner.graphs = GraphCache(record_operators, torch.device("cpu"))
    for index in range(5):
        batch, batch_labels = foveate.Batch.of(images[index:][:8]).seeded(0), labels[index:][:8]
        assert torch.equal(captured(batch, batch_labels).pixels, eager(batch, batch_labels).pixels)
        network[0].weight.data.mul_(-1)
    assert captured.runner.graphs.outcomes == {"captured": 1}


class BranchOnValue(nn.Module):
    def forward(self, images):
        return images if images.max() <= 1 else images / 255


def test_model_that_reads_a_value_runs_eagerly(trained_problem):
    network, images, labels = trained_problem
    model, attack = nn.Sequential(BranchOnValue(), network), ATTACKS["pgd-top-2"]
    assert compare_with_replay(attack, model, images[:8], labels[:8]) == {"failed": 1}


@dataclass(frozen=True, kw_only=True)
class HostSchedule(foveate.Descent):
    """Breaks the contract of `is_capturable`: its step size comes from Python state."""

    is_capturable = True

    def init(self, state):
        vars(type(self))["sizes"][:] = [0.001 * count for count in range(16)]

    def step(self, state, logits, gradient):
        state.move_to(state.pixels - self.sizes.pop(0) * gradient.sign())

    sizes = []  # noqa: RUF012


def test_replay_that_differs_is_not_used(trained_problem):
    network, images, labels = trained_problem
    runner = foveate.Runner(network, images)
    runner.graphs = GraphCache(record_operators, runner.device)
    HostSchedule(0.5, steps=14)(runner, images, labels)
    assert runner.graphs.outcomes == {"mismatched": 1}
    assert len(HostSchedule.sizes) == 1  # the later steps ran in Python again


def test_subclass_is_not_captured_and_gets_an_integer_iteration(trained_problem):
    iterations = []

    class Logged(foveate.PGD):
        def step(self, state, logits, gradient):
            iterations.append((state.iteration, len(state.judge.source)))
            return super().step(state, logits, gradient)

    network, images, labels = trained_problem
    attack = Logged(0.4, norm="l2", steps=6, widen=2, stop_early=False)
    expected = foveate.PGD(**vars(attack))(network, images[:8], labels[:8])
    assert torch.equal(attack(network, images[:8], labels[:8]).images, expected.images)
    assert iterations == [(iteration, 8) for iteration in range(6)]
    assert {type(iteration) for iteration, _ in iterations} == {int}
    assert not compare_with_replay(attack, network, images[:8], labels[:8])


@pytest.mark.parametrize("name", ATTACKS)
def test_step_compiles_to_one_graph_for_all_iterations(trained_problem, name):
    network, images, labels = trained_problem
    attack, graphs = ATTACKS[name], []
    runner, threat = foveate.Runner(network, images), foveate.threats.create_threat(attack.norm)
    goal = Goal(labels[:8], attack.top_k)
    judge = foveate.Judge(runner, foveate.Batch.of(images[:8]), goal, threat.at(attack.eps))

    def take_step(state, pixels):
        logits = network(pixels)
        (gradient,) = torch.autograd.grad(attack.objective(state.goal, logits).sum(), pixels)
        attack.step(state, logits.detach(), gradient)
        return state.pixels

    torch.compiler.reset()
    compiled = torch.compile(
        take_step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for iteration in (0, 7):
        states = [Loop(attack, judge, goal)._create_state(judge.everyone(), "keep") for _ in "ab"]
        for state in states:
            state.iteration, state.cooling = torch.tensor(iteration), torch.tensor(0.9**iteration)
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            pixels = states[0].pixels.clone().requires_grad_()
            torch.testing.assert_close(compiled(states[0], pixels), take_step(states[1], pixels))
    assert len(graphs) == 1


@dataclass(frozen=True, kw_only=True)
class Countdown(foveate.Descent):
    """Image `row` is done after `row` steps, but `confirm` accepts odd rows only from step 8."""

    is_capturable = True

    def init(self, state):
        return torch.zeros_like(state.rows)

    def step(self, state, logits, gradient):
        state.memory = state.memory + 1
        return state.memory >= state.rows

    def confirm(self, state):
        return (state.rows % 2 == 0) | (state.memory >= 8)


@pytest.mark.parametrize("batch_size", [1, 3, 64])
def test_images_leave_at_sync_points_and_resume_if_unconfirmed(trained_problem, batch_size):
    network, images, labels = trained_problem
    runner = foveate.Runner(network, images, batch_size=batch_size)
    judge = foveate.Judge(runner, foveate.Batch.of(images[:16]), Goal(labels[:16]), foveate.Linf(0))
    step_counts = torch.zeros(16, dtype=torch.int64)
    for state in Countdown(steps=20).descend(judge, judge.everyone()):
        step_counts[state.rows] += state.memory
    assert step_counts.tolist() == [2, 8, 2, 8, 5, 8, 8, 8, 8, 13, 13, 13, 13, 13, 20, 20]
