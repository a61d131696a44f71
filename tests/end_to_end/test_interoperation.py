"""Foveate works with other attack libraries, and with torch's copying and compilation."""

import copy
import subprocess
import sys

import pytest
import torch
from toys import create_small_cnn

import foveate

# These libraries and torch's compiler warn of their own deprecations.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def defended(trained_problem):
    return (
        foveate.Foveated(copy.deepcopy(trained_problem[0]), foveate.RandomCrop()),
        trained_problem[1][:8],
        trained_problem[2][:8],
    )


def test_foolbox_attacks_a_foveated_model(defended):
    import foolbox

    model, images, labels = defended
    wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
    assert foolbox.attacks.LinfPGD()(wrapped, images, labels, epsilons=0.25)[2].all()


def test_torchattacks_attacks_a_foveated_model(defended):
    model, images, labels = defended
    examples = pytest.importorskip("torchattacks").PGD(model, 0.25, 0.03, 20)(images, labels)
    assert (model(examples).argmax(1) != labels).all()


@pytest.mark.parametrize("foveation", [foveate.RandomCrop(), foveate.SaliencyCrop()])
def test_deepcopy_state_dict_and_compile(foveation, trained_problem):
    network, images, _ = trained_problem
    model, batch = foveate.Foveated(network, foveation), foveate.Batch.of(images[:4]).seeded(0)
    restored = foveate.Foveated(create_small_cnn().eval(), foveation)
    restored.load_state_dict(model.state_dict())
    with torch.no_grad():
        for clone in (
            copy.deepcopy(model),
            restored,
            compiled := torch.compile(model, backend="aot_eager"),
        ):
            torch.testing.assert_close(clone(batch), model(batch), atol=1e-4, rtol=1e-4)
        assert not torch.equal(compiled(images[:4]), compiled(images[:4]))


def test_help_does_not_import_torch():
    code = "import sys, foveate.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_audit_includes_external_attacks(photo_directory, classifier, tmp_path):
    import foolbox

    torchattacks, heights = pytest.importorskip("torchattacks"), set()

    def attack_with_foolbox(model, images, labels, eps):
        heights.add(images.shape[2])
        wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
        return foolbox.attacks.LinfPGD(steps=3)(wrapped, images, labels, epsilons=eps)[1]

    def attack_with_torchattacks(model, images, labels, eps):
        return torchattacks.PGD(model, eps, steps=3)(images, labels)

    model = copy.deepcopy(classifier).train()
    attacks = [attack_with_foolbox, attack_with_torchattacks]
    audit = foveate.audit(photo_directory, model, attacks=attacks, eps=0.005, out=tmp_path / "out")
    assert heights == {20, 24, 28}
    assert "includes attack_with_torchattacks" in audit.notes[2]
    assert all(module.training for module in model.modules())
    assert all(weight.grad is None for weight in model.parameters())
