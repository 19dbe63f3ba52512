"""CLIP's text tower, for many class names behind a learned prompt."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..utils.devices import send

Tokens = Sequence[int]  # a text's token ids, without the start and the end token

PACK_TOKENS = 128  # of names, in one sequence: attention is quadratic in it
CHUNK_TOKENS = 2048  # in one call of the tower: memory is proportional to it


class TextEncoder(nn.Module):
    """Encodes `[start, prompt, name, end]`, with the values and gradients of one stock, padded sequence for each."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        tower = clip.text_model
        tower.set_attn_implementation("sdpa")  # flash attention would ignore our mask
        self.embeddings = tower.embeddings
        self.encoder = tower.encoder
        self.readout = nn.Sequential(tower.final_layer_norm, clip.text_projection)
        self.width: int = tower.config.hidden_size
        self.max_length: int = tower.config.max_position_embeddings
        self.logit_scale: float = clip.logit_scale.exp().item()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # frozen, so its dropout stays off

    def set_tokenizer(self, tokenizer_json: str) -> None:
        self.tokenizer_json = tokenizer_json
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._start, self._end = self._tokenizer.encode("").ids  # OpenAI's configs give a wrong end id, 2

    def tokenize(self, text: str) -> Tokens:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def embed(self, tokens: Tokens | Sequence[Tokens]) -> Tensor:
        table = self.embeddings.token_embedding
        return table(send(torch.tensor(tokens, dtype=torch.long), table.weight.device))

    def all_pairs(self, prompts: Tensor, names: Sequence[Tokens]) -> Tensor:
        """Every prompt [prompts, length, width] before every name -> [prompts, names, feature size].

        Attention is causal, so the start and the prompt are the same before every name. One sequence therefore packs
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
        """Prompt i before name i alone -> [names, feature size]."""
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

    def _contexts(self, prompts: Tensor) -> Tensor:
        return torch.cat([self.embed([self._start]).expand(len(prompts), -1, -1), prompts], dim=1)

    def _packed(self, contexts: Tensor, pack: Sequence[Tokens]) -> Tensor:
        count, shared = contexts.shape[:2]
        names = self.embed([token for name in pack for token in name]).expand(count, -1, -1)
        positions = torch.cat([torch.arange(shared), *(shared + torch.arange(len(name)) for name in pack)])
        lengths = torch.tensor([shared, *map(len, pack)])
        owner = torch.repeat_interleave(lengths)  # 0 for the context, then 1, 2, ... for the names
        visible = ((owner == 0) | (owner == owner[:, None])).tril()
        hidden = self._tower(torch.cat([contexts, names], dim=1), positions, visible)
        return self.readout(hidden[:, send(lengths.cumsum(0)[1:] - 1, hidden.device)]).float()

    def _tower(self, tokens: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        # Not through the embeddings' own forward, which refuses a pack that is longer than one text may be.
        hidden = tokens + self.embeddings.position_embedding(send(positions, tokens.device))
        mask = send(visible[None, None], tokens.device)
        return self.encoder(inputs_embeds=hidden, attention_mask=mask).last_hidden_state


def _packs(names: Sequence[Tokens]) -> list[list[Tokens]]:
    packs: list[list[Tokens]] = [[]]
    for name in names:
        if packs[-1] and sum(map(len, packs[-1])) + len(name) > PACK_TOKENS:
            packs.append([])
        packs[-1].append(name)
    return packs
