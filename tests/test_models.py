"""The reference networks have their published sizes, and every weight takes part."""

import math

import pytest
import torch
import torch.nn.functional as F

from gradwire import models
from gradwire.errors import UsageError
from gradwire.models.alexnet import AlexNet
from gradwire.models.lenet import LeNet
from gradwire.models.resnet import ResNet
from gradwire.models.squeezenet import SqueezeNet
from gradwire.models.transformer import Transformer
from gradwire.models.vgg import VGG19
from gradwire.train import config


@pytest.mark.parametrize(
    ("build", "millions"),
    [
        (lambda: ResNet(18), 11.7),
        (lambda: ResNet(34), 21.8),
        (lambda: ResNet(50), 25.5),
        (VGG19, 143.7),
        (AlexNet, 61.1),
        (SqueezeNet, 1.2),
        (LeNet, 0.4),
        (Transformer, 16.8),
    ],
)
def test_weight_count(build, millions):
    with torch.device("meta"):
        model = build()
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize("pixels", [32, 64, 224])
def test_vgg_takes_any_image_size(pixels):
    with torch.device("meta"):
        assert VGG19()(torch.empty(2, 3, pixels, pixels)).shape == (2, 1000)


def test_the_command_knows_every_model():
    assert (*models.CLASSIFIERS, *models.TRANSLATORS) == config.CLASSIFIERS + config.TRANSLATORS


@pytest.mark.parametrize("name", models.CLASSIFIERS)
def test_a_classifier_starts_undecided_and_all_of_it_learns(name):
    torch.manual_seed(0)
    model = models.CLASSIFIERS[name]((1, 28, 28), 37)
    loss = F.cross_entropy(model(torch.randn(4, 1, 28, 28)), torch.arange(4))
    assert loss.item() == pytest.approx(math.log(37), rel=0.05)
    loss.backward()
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == []


@pytest.mark.parametrize("name", models.CLASSIFIERS)
@pytest.mark.parametrize("shape", [(3, 5, 9), (1, 70, 33), (3, 224, 224)])
def test_a_classifier_takes_any_shape(name, shape):
    with torch.device("meta"):
        assert models.CLASSIFIERS[name](shape, 7)(torch.empty(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("name", models.TRANSLATORS)
def test_a_translator_starts_undecided_and_sees_no_padding_or_later_word(name):
    torch.manual_seed(0)
    model = models.TRANSLATORS[name](30, 40).eval()
    source, target = torch.randint(1, 30, (3, 7)), torch.randint(1, 40, (3, 6))
    source[0, 4:] = 0
    logits = model(source, target)
    torch.testing.assert_close(model(source[:1, :4], target[:1, :3]), logits[:1, :3])
    loss = F.cross_entropy(logits.flatten(0, 1), target.flatten())
    assert loss.item() == pytest.approx(math.log(40), rel=0.02)
    loss.backward()
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == []


def test_transformer_sees_only_earlier_words():
    model = Transformer(layers=2, width=128, words=50, context=8)
    tokens = torch.randint(50, (3, 8))
    changed = tokens.clone()
    changed[:, 5] = (changed[:, 5] + 1) % 50
    before, after = model(tokens), model(changed)
    assert before.shape == (3, 8, 50)
    torch.testing.assert_close(before[:, :5], after[:, :5])
    assert not torch.allclose(before[:, 6:], after[:, 6:])


def test_impossible_shapes_are_refused():
    with pytest.raises(UsageError, match="18, 34 or 50"):
        ResNet(20)
    with pytest.raises(UsageError, match="multiple of 64"):
        Transformer(width=100)
    with pytest.raises(UsageError, match="4 positions"):
        Transformer(layers=1, width=64, words=9, context=4)(torch.zeros(1, 5, dtype=torch.long))
