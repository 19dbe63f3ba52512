"""Loading a base model and its processor, and finding where one came from."""

import copy
import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedTokenizerFast, ViTImageProcessorPil
from transformers.models.auto.image_processing_auto import AutoImageProcessor  # the top-level one needs torchvision
from transformers.utils import logging

from .families import architecture_named, image_encoders_for
from .records import BaseIdentity, Fingerprint, Token

GIVE_THE_BASE = "give it to a command as --base, or load it and call ContinualModel.from_pretrained(base, path)"
_IF_PRIVATE = "If it is private, pass token= or set HF_TOKEN."
_LFS_POINTER = b"version https://git-lfs"


def fingerprint(parts: Sequence[nn.Module]) -> Fingerprint:
    summaries = [summary for part in parts for summary in sorted(map(_summarise, _weights(part)))]
    signs, magnitudes = zip(*summaries, strict=True)
    return Fingerprint(signs=hashlib.sha256(b"".join(signs)).hexdigest(), magnitudes=magnitudes)


def load_again(base: BaseIdentity, token: Token = None) -> nn.Module:
    if base.name is None:
        raise ValueError(
            "This model's base has no name to load it by: it was built in memory, is a PeftModel, or was a folder on "
            f"its author's machine. Get that base, and {GIVE_THE_BASE}."
        )
    architecture = architecture_named(base.architecture)
    if Path(base.name).is_absolute() and not Path(base.name).is_dir():
        raise FileNotFoundError(f"This model's base was in {base.name}, which is gone. Find it, and {GIVE_THE_BASE}.")
    with loading_quietly(base.name):
        return architecture.from_pretrained(base.name, revision=base.revision, token=token, dtype=torch.float32)


def load_base(name: str, token: Token = None) -> nn.Module:
    name = os.path.expanduser(name)  # noqa: PTH111 - a Hub name is no path
    with loading_quietly(name):
        config = AutoConfig.from_pretrained(name, token=token, trust_remote_code=False)
    if not image_encoders_for(config):
        raise ValueError(f"{name} is a {config.model_type} model, which is no image encoder.")
    with loading_quietly(name):
        return AutoModel.from_pretrained(name, token=token, trust_remote_code=False, dtype=torch.float32)


def load_processor(name: str | None, revision: str | None, token: Token = None) -> Any:
    if name is None:
        raise ValueError("This base model was built in memory, so it has no image processor. Pass processor=.")
    # DINOv3's own processor needs torchvision, and does with its settings what ViT's does.
    return _load_part(name, revision, token, AutoImageProcessor, dinov3_vit=ViTImageProcessorPil)


def load_tokenizer(processor: Any, name: str | None, revision: str | None, token: Token = None) -> str:
    """The processor's tokenizer, or else the named model's, as JSON that also tells its padding token."""
    tokenizer: Any = getattr(processor, "tokenizer", None)
    if not hasattr(tokenizer, "backend_tokenizer") and name is not None:
        # SigLIP's own class needs sentencepiece and has no JSON, but its checkpoints hold the same as tokenizer.json.
        tokenizer = _load_part(name, revision, token, AutoTokenizer, siglip=PreTrainedTokenizerFast)
    # Of no files at all, transformers makes a tokenizer with only the special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("This method needs the base model's tokenizer. Pass a processor= that has a fast one.")
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    if tokenizer.pad_token is not None:
        backend.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    return backend.to_str()


def _load_part(name: str, revision: str | None, token: Token, loader: Any, **loaders_by_model_type: Any) -> Any:
    options = {"revision": revision, "token": token, "trust_remote_code": False}
    with loading_quietly(name, "" if Path(name).is_absolute() else _IF_PRIVATE):
        model_type = AutoConfig.from_pretrained(name, **options).model_type
        return loaders_by_model_type.get(model_type, loader).from_pretrained(name, **options)


def _weights(part: nn.Module) -> Iterator[Tensor]:
    for name, weight in part.named_parameters():
        if "weights_in" in name:  # Dinov2's SwiGLU, which later transformers split in two
            yield from weight.chunk(2)
        elif name != "mask_token":  # unused, and absent from some checkpoints
            yield weight
    yield from (buffer for name, buffer in part.named_buffers() if name.endswith(("running_mean", "running_var")))
    for module in part.modules():
        if isinstance(scales := getattr(module, "scaling", None), dict):  # a peft layer: how much each adapter counts
            active = () if getattr(module, "disable_adapters", False) else getattr(module, "active_adapters", ())
            yield torch.tensor([scale * (name in active) for name, scale in scales.items()], dtype=torch.float32)


def _summarise(weight: Tensor) -> tuple[bytes, float]:
    signs = np.packbits(weight.signbit().cpu().numpy())
    return hashlib.sha256(signs.tobytes()).digest(), float(f"{weight.abs().mean().item():.4g}")


def name_of(model: Any) -> str | None:
    """Its Hub name, or its folder's absolute path. None if it was built in memory."""
    name = model.name_or_path
    if name and (Path(name).is_dir() or Path(name).is_absolute()):
        return str(Path(name).resolve())
    return name or None


def find_commit(
    name: str | None, base: BaseIdentity, has_our_weights: Callable[[nn.Module], bool], token: Token = None
) -> str | None:
    """The commit that a base was loaded from, of which newer transformers keep no record.

    It is the default branch's, unless the cache holds another commit and the weights are that one's.
    """
    if name is None or Path(name).is_absolute():
        return None
    if base.revision:
        return base.revision
    try:
        newest = Path(hf_hub_download(name, "config.json", token=token)).parent.name
    except (OSError, HFValidationError):  # it is private, or we are offline
        newest = None
    cached = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model")).glob("snapshots/*/*")
    with_weights = {file.parent for file in cached if file.suffix in (".safetensors", ".bin")}
    snapshots = sorted(with_weights, key=lambda snapshot: (snapshot.name != newest, snapshot))
    if [snapshot.name for snapshot in snapshots] == [newest]:  # as nearly always, which spares a second load
        return newest
    for snapshot in snapshots:
        try:
            with loading_quietly(name), torch.random.fork_rng(devices=[]):
                candidate = architecture_named(base.architecture).from_pretrained(snapshot, dtype=torch.float32)
        except OSError:  # half downloaded
            continue
        if has_our_weights(candidate):
            return snapshot.name
    return newest


@contextmanager
def loading_quietly(name: str, advice: str = "") -> Iterator[None]:
    """No report of unused weights, which the fingerprint makes needless."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(max(verbosity, logging.ERROR))
    hook = logging.set_tqdm_hook(_bar_for_terminals)
    try:
        yield
    except Exception as error:  # timm, safetensors and pickle each have kinds of their own
        cause = _lfs_pointer_in(name) or str(error).strip().partition("\n")[0]
        raise OSError(f"Cannot load the base model {name}: {cause} {advice}".strip()) from error
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


def _lfs_pointer_in(folder: str) -> str | None:
    for file in sorted(Path(folder).glob("*.safetensors")) or sorted(Path(folder).glob("*.bin")):
        if file.is_file() and file.stat().st_size < 1024 and file.read_bytes().startswith(_LFS_POINTER):
            return f"{file.name} is only a Git LFS pointer. Install Git LFS, and run `git lfs pull` in that folder."
    return None


def _bar_for_terminals(make_bar: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return make_bar(*arguments, **(options if sys.stderr.isatty() else options | {"disable": True}))
