"""Each row's model, with a batch, a loss, and the places where a user would checkpoint it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradwire.bench.activations.rows import Row
from gradwire.errors import UsageError, check_extra
from gradwire.models.mlp import MLP
from gradwire.models.resnet import ResNet
from gradwire.models.transformer import Transformer
from gradwire.models.translators import LstmTranslator


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    #: Runs forward. Its argument asks for the chunked loss.
    loss: Callable[[bool], Tensor]
    #: Each block as an object and the name of its method.
    blocks: list[tuple[Any, str]]


def check(row: Row) -> None:
    if row.pretrained:
        check_extra("transformers", "huggingface", f"The row {row.name}")


def build(row: Row) -> Subject:
    """The same weights and batch each time."""
    torch.manual_seed(0)
    return _BUILDERS[row.name](row)


def _translator(row: Row) -> Subject:
    words = 16_000 if row.chunked else 2_000
    model = LstmTranslator(words, words, hidden=512)
    source, target, wanted = torch.randint(1, words, (3, row.batch, 50))

    def loss(chunked: bool) -> Tensor:
        if chunked:
            mean: Tensor = model(source, target, wanted)[0]
            return mean
        return F.cross_entropy(model(source, target).flatten(0, 1), wanted.flatten())

    return Subject(model, loss, [(model, "step"), (model.encoder, "forward")])


class _GruDecoder(nn.Module):
    """A GRU that reads given encoder states by additive attention, in many small operators."""

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.keys = nn.Linear(width, width, bias=False)
        self.query = nn.Linear(width, width)
        self.score = nn.Linear(width, 1, bias=False)
        self.cell = nn.GRUCell(2 * width, width)
        self.head = nn.Linear(width, words)

    def forward(self, memory: Tensor, tokens: Tensor) -> Tensor:
        keys, state = self.keys(memory), memory.new_zeros(len(memory), memory.shape[2])
        states = []
        for word in self.embedding(tokens).unbind(1):
            states.append(state := self.step(word, state, keys, memory))
        logits: Tensor = self.head(torch.stack(states, 1))
        return logits

    def step(self, word: Tensor, state: Tensor, keys: Tensor, memory: Tensor) -> Tensor:
        scores = self.score(torch.tanh(keys + self.query(state)[:, None]))[..., 0]
        context = torch.bmm(scores.softmax(1)[:, None], memory)[:, 0]
        following: Tensor = self.cell(torch.cat([word, context], 1), state)
        return following


def _gru_decoder(row: Row) -> Subject:
    words, width, length = 256, 256, 40
    model, memory = _GruDecoder(words, width), torch.randn(row.batch, length, width)
    tokens, wanted = torch.randint(words, (2, row.batch, length))

    def loss(_: bool) -> Tensor:
        return F.cross_entropy(model(memory, tokens).flatten(0, 1), wanted.flatten())

    return Subject(model, loss, [(model, "step")])


def _classifier(model: nn.Module, inputs: Tensor, blocks: Any) -> Subject:
    labels = torch.randint(10, (len(inputs),))
    return Subject(model, lambda _: F.cross_entropy(model(inputs), labels), _forwards(blocks))


def _resnet(row: Row) -> Subject:
    model = ResNet(34, (3, 32, 32), 10, width=32)
    return _classifier(model, torch.randn(row.batch, 3, 32, 32), list(model.layers)[1:])


def _tiny(row: Row) -> Subject:
    model = MLP((64,), 10, (64, 64))
    return _classifier(model, torch.randn(row.batch, 64), [model])


def _transformer(row: Row) -> Subject:
    layers = [
        nn.TransformerEncoderLayer(256, 4, 1024, 0.1, "gelu", batch_first=True, norm_first=True)
        for _ in range(6)
    ]
    model = nn.Sequential(nn.Embedding(256, 256), *layers, nn.LayerNorm(256), nn.Linear(256, 256))
    return _of_bytes(row, model, layers)


def _gpt(row: Row) -> Subject:
    model = Transformer(layers=6, width=256, words=256, context=128, dropout=0.1)
    return _of_bytes(row, model, model.blocks)


def _of_bytes(row: Row, model: nn.Module, blocks: Any) -> Subject:
    tokens, wanted = torch.randint(256, (2, row.batch, 128))

    def loss(_: bool) -> Tensor:
        return F.cross_entropy(model(tokens).flatten(0, 1), wanted.flatten())

    return Subject(model, loss, _forwards(blocks))


def _language_model(row: Row) -> Subject:
    model = _pretrained("AutoModelForCausalLM", row)
    tokens = torch.randint(model.config.vocab_size, (row.batch, 256))
    # A cache of keys and values is of no use in training, and breaks checkpointing.
    return Subject(
        model,
        lambda _: model(input_ids=tokens, labels=tokens, use_cache=False).loss,
        _forwards(model.transformer.h),
    )


def _image_model(row: Row) -> Subject:
    model = _pretrained("AutoModelForImageClassification", row)
    images, labels = torch.randn(row.batch, 3, 224, 224), torch.randint(1000, (row.batch,))
    layers = [layer for stage in model.resnet.encoder.stages for layer in stage.layers]
    blocks = _forwards([model.resnet.embedder, *layers])
    return Subject(model, lambda _: model(pixel_values=images, labels=labels).loss, blocks)


def _pretrained(loader: str, row: Row) -> Any:
    transformers: Any = __import__("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, loader).from_pretrained(row.pretrained).train()
    except OSError as error:
        raise UsageError(f"Cannot load {row.pretrained} from Hugging Face: {error}") from None


def _forwards(modules: Any) -> list[tuple[Any, str]]:
    return [(module, "forward") for module in modules]


_BUILDERS: dict[str, Callable[[Row], Subject]] = {
    "lstm": _translator,
    "lstm-16k": _translator,
    "gru": _gru_decoder,
    "resnet34": _resnet,
    "transformer": _transformer,
    "gpt": _gpt,
    "tiny": _tiny,
    "distilgpt2": _language_model,
    "hf-resnet50": _image_model,
}
