"""The text towers of CLIP and SigLIP, for many class names behind a learned prompt."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..utils.devices import send

Tokens = Sequence[int]  # a text's token ids, without the start and the end token

PACK_TOKENS = 128  # of names, in one sequence: attention is quadratic in it
CHUNK_TOKENS = 2048  # in one call of the tower: memory is proportional to it


class TextEncoder(nn.Module, ABC):
    """Encodes a prompt and then a name, with the values and gradients of one stock, padded sequence for each.

    Attributes:
        packs: Whether many names can share one sequence. Otherwise each pair costs a whole, padded one.
        room: The most tokens that a prompt and a name may have together.
    """

    packs: ClassVar[bool]
    room: int

    def __init__(self, model: Any, projection: nn.Module) -> None:
        super().__init__()
        tower = model.text_model
        tower.set_attn_implementation("sdpa")  # flash attention would ignore our mask
        self.embeddings = tower.embeddings
        self.encoder = tower.encoder
        self.readout = nn.Sequential(tower.final_layer_norm, projection)
        self.width: int = tower.config.hidden_size
        self.max_length: int = tower.config.max_position_embeddings
        self.logit_scale: float = model.logit_scale.exp().item()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # frozen, so its dropout stays off

    def parts(self) -> list[nn.Module]:
        """All the weights in use. Saved fingerprints depend on their order."""
        return [self.embeddings, *self.encoder.layers, self.readout]

    def set_tokenizer(self, tokenizer_json: str) -> None:
        self.tokenizer_json = tokenizer_json
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        padding = self._tokenizer.padding
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        *self._start, self._end = self._tokenizer.encode("").ids  # OpenAI's configs give a wrong end id, 2
        self._padding = padding["pad_id"] if padding else self._end
        self.room = self.max_length - len(self._start) - 1

    def tokenize(self, text: str) -> Tokens:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def embed(self, tokens: Tokens | Sequence[Tokens]) -> Tensor:
        table = self.embeddings.token_embedding
        return table(send(torch.tensor(tokens, dtype=torch.long), table.weight.device))

    def plain(self, texts: Sequence[Tokens]) -> Tensor:
        """With no prompt -> [texts, feature size]."""
        return self.all_pairs(self.embed([[]]), texts)[0]

    def all_pairs(self, prompts: Tensor, names: Sequence[Tokens]) -> Tensor:
        """Every prompt [prompts, length, width] before every name -> [prompts, names, feature size]."""
        features = self.pairs(prompts.repeat_interleave(len(names), dim=0), [*names] * len(prompts))
        return features.unflatten(0, (len(prompts), len(names)))

    @abstractmethod
    def pairs(self, prompts: Tensor, names: Sequence[Tokens]) -> Tensor:
        """Prompt i before name i alone -> [names, feature size]."""

    def _contexts(self, prompts: Tensor) -> Tensor:
        return torch.cat([self.embed(self._start).expand(len(prompts), -1, -1), prompts], dim=1)

    def _tower(self, tokens: Tensor, positions: Tensor, visible: Tensor | None) -> Tensor:
        # Not through the embeddings' own forward, which refuses a pack that is longer than one text may be.
        hidden = tokens + self.embeddings.position_embedding(send(positions, tokens.device))
        mask = None if visible is None else send(visible[None, None], tokens.device)
        return self.encoder(inputs_embeds=hidden, attention_mask=mask).last_hidden_state


class ClipText(TextEncoder):
    packs = True

    def __init__(self, model: Any) -> None:
        super().__init__(model, model.text_projection)

    def all_pairs(self, prompts: Tensor, names: Sequence[Tokens]) -> Tensor:
        """Attention is causal, so the start and the prompt are the same before every name. One sequence therefore packs
        `[start, prompt, name 1, end, name 2, end, ...]`, with restarting positions and a mask between the names.
        """
        contexts = self._contexts(prompts)
        ended = [[*name, self._end] for name in names]
        # Past two chunks, activations are made again in the backward pass, so that they never pile up.
        recompute = contexts.requires_grad and len(contexts) * sum(map(len, ended)) > 2 * CHUNK_TOKENS
        columns = []
        for pack in _packs(ended):
            rows = max(1, CHUNK_TOKENS // (contexts.shape[1] + sum(map(len, pack))))
            parts = [
                checkpoint(self._packed, part, pack, use_reentrant=False) if recompute else self._packed(part, pack)
                for part in contexts.split(rows)
            ]
            columns.append(torch.cat(parts))
        return torch.cat(columns, dim=1)

    def pairs(self, prompts: Tensor, names: Sequence[Tokens]) -> Tensor:
        contexts = self._contexts(prompts)
        longest = max(map(len, names))
        positions = torch.arange(contexts.shape[1] + longest + 1)
        rows = max(1, CHUNK_TOKENS // len(positions))
        features = []
        for start in range(0, len(names), rows):
            chunk = names[start : start + rows]
            padded = self.embed([[*name, *[self._end] * (longest + 1 - len(name))] for name in chunk])
            tokens = torch.cat([contexts[start : start + rows], padded], dim=1)
            hidden = self._tower(tokens, positions, positions <= positions[:, None])
            features.append(hidden[range(len(chunk)), [contexts.shape[1] + len(name) for name in chunk]])
        return self.readout(torch.cat(features)).float()

    def _packed(self, contexts: Tensor, pack: Sequence[Tokens]) -> Tensor:
        count, shared = contexts.shape[:2]
        names = self.embed([token for name in pack for token in name]).expand(count, -1, -1)
        positions = torch.cat([torch.arange(shared), *(shared + torch.arange(len(name)) for name in pack)])
        lengths = torch.tensor([shared, *map(len, pack)])
        owner = torch.repeat_interleave(lengths)  # 0 for the context, then 1, 2, ... for the names
        visible = ((owner == 0) | (owner == owner[:, None])).tril()
        hidden = self._tower(torch.cat([contexts, names], dim=1), positions, visible)
        return self.readout(hidden[:, send(lengths.cumsum(0)[1:] - 1, hidden.device)]).float()


class SiglipText(TextEncoder):
    """Every token sees all others, even the padding, and the last one is read. So nothing can be shared or left out."""

    packs = False

    def __init__(self, model: Any) -> None:
        super().__init__(model, model.text_model.head)

    def tokenize(self, text: str) -> Tokens:
        # SigLIP 2 learned on lower case, but its tokenizer leaves that to us. SigLIP's would join hyphenated words.
        return super().tokenize(text.lower().replace("-", " "))

    def pairs(self, prompts: Tensor, names: Sequence[Tokens]) -> Tensor:
        contexts = self._contexts(prompts)
        length = self.max_length - contexts.shape[1]
        padded = [[*name, self._end, *[self._padding] * length][:length] for name in names]
        rows = max(1, CHUNK_TOKENS // self.max_length)
        recompute = contexts.requires_grad and len(names) > 2 * rows  # so that activations never pile up
        features = []
        for start in range(0, len(names), rows):
            chunk = (contexts[start : start + rows], padded[start : start + rows])
            features.append(checkpoint(self._whole, *chunk, use_reentrant=False) if recompute else self._whole(*chunk))
        return torch.cat(features)

    def _whole(self, contexts: Tensor, padded: Sequence[Tokens]) -> Tensor:
        tokens = torch.cat([contexts, self.embed(padded)], dim=1)
        return self.readout(self._tower(tokens, torch.arange(self.max_length), None)[:, -1]).float()


TEXT_ENCODERS: dict[str, type[ClipText | SiglipText]] = {"CLIPModel": ClipText, "SiglipModel": SiglipText}


def _packs(names: Sequence[Tokens]) -> list[list[Tokens]]:
    packs: list[list[Tokens]] = [[]]
    for name in names:
        if packs[-1] and sum(map(len, packs[-1])) + len(name) > PACK_TOKENS:
            packs.append([])
        packs[-1].append(name)
    return packs
