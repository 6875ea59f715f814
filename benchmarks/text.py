"""Text models, a tagger and a recommender, beside `quantize_dynamic`. The last two have random weights."""

import torch
import transformers
from torch import Tensor, nn

from benchmarks.prose import paragraphs, token_rows
from benchmarks.versus_dynamic import Subject, kl, main, noise

LENGTH, BATCH, BATCHES = 64, 8, 16


def _batches(**inputs: Tensor) -> list[dict[str, Tensor]]:
    rows = zip(*(x.split(BATCH) for x in inputs.values()), strict=True)
    return [dict(zip(inputs, row, strict=True)) for row in rows]


def _split(**inputs: Tensor) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
    batches = _batches(**inputs)
    return batches[:BATCHES], batches[BATCHES:]


class _Pooled(nn.Module):
    def __init__(self, name: str, **config: int) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name, **config)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def cosine_distance(exact: Tensor, found: Tensor) -> Tensor:
    return 1 - torch.cosine_similarity(exact, found).mean()


def encoded(name: str, texts: list[str]) -> list[dict[str, Tensor]]:
    options = {"padding": "max_length", "truncation": True, "max_length": LENGTH, "return_tensors": "pt"}
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts[: 2 * BATCH * BATCHES], **options)
    return _batches(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask)


def encoder(name: str, **config: int) -> Subject:
    both = encoded(name, paragraphs())
    batches = both[:BATCHES], both[BATCHES:]
    free = {key: {1: "length"} for key in batches[0][0]}
    if "sst-2" in name:
        return Subject(
            transformers.AutoModelForSequenceClassification.from_pretrained(name, **config), *batches, kl, free
        )
    return Subject(_Pooled(name, **config).eval(), *batches, cosine_distance, free)


def causal(name: str) -> Subject:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    return Subject(
        model, *_split(input_ids=token_rows(name, BATCH * (BATCHES + 4), LENGTH)), kl, {"input_ids": {1: "length"}}
    )


class _Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(10_000, 128), nn.Linear(512, 17)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.words(ids))[0])


def tagger(_: str) -> Subject:
    ids = torch.randint(10_000, (2 * BATCH * BATCHES, LENGTH))
    return Subject(_Tagger().eval(), *_split(ids=ids), noise, {"ids": {1: "length"}})


class _Recommender(nn.Module):
    """Scores 100 items for a user with a history."""

    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(50_000, 32), nn.Embedding(50_000, 32)
        self.history = nn.EmbeddingBag(50_000, 32)
        self.score = nn.Sequential(nn.Linear(96, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, user: Tensor, history: Tensor, items: Tensor) -> Tensor:
        person = torch.cat([self.users(user), self.history(history)], 1)[:, None].expand(-1, items.shape[1], -1)
        return self.score(torch.cat([person, self.items(items)], 2))[..., 0]


def recommender(_: str) -> Subject:
    user, history, items = (torch.randint(50_000, (2 * BATCH * BATCHES, *more)) for more in ((), (20,), (100,)))
    return Subject(_Recommender().eval(), *_split(user=user, history=history, items=items), noise)


SUBJECTS = {
    "sentence-transformers/all-MiniLM-L6-v2": encoder,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": encoder,
    "distilbert/distilgpt2": causal,
    "tagger": tagger,
    "recommender": recommender,
}

if __name__ == "__main__":
    main(SUBJECTS, __doc__)
