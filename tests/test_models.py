"""The reference networks have their published sizes, and every weight takes part."""

import pytest
import torch

from gradwire.errors import UsageError
from gradwire.models.resnet import ResNet
from gradwire.models.transformer import Transformer
from gradwire.models.vgg import VGG19


@pytest.mark.parametrize(
    ("build", "millions"),
    [
        (lambda: ResNet(18), 11.7),
        (lambda: ResNet(34), 21.8),
        (lambda: ResNet(50), 25.5),
        (VGG19, 143.7),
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


@pytest.mark.parametrize("depth", [18, 50])
def test_every_resnet_weight_gets_a_gradient(depth):
    model = ResNet(depth, classes=7)
    logits = model(torch.randn(2, 3, 40, 40))
    assert logits.shape == (2, 7)
    logits.square().sum().backward()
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
