"""Data of empty files, which is enough for a listing since that opens no image."""

from pathlib import Path

from continual_prompts.data.sources.listing import list_images


def write(root, *names, **texts):
    """Empty files, and text files given as `metadata_csv="..."`."""
    files = dict.fromkeys(names, "") | {".".join(name.rsplit("_", 1)): text for name, text in texts.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8", newline="")
    return root


def listed(root, data=".", *arguments, **options):
    """Each image's path below `root`, with its label."""
    listing = list_images(root / data if isinstance(data, str) else data, *arguments, **options)
    paths = [Path(source).relative_to(root).as_posix() for source in listing.sources]
    return list(zip(paths, listing.labels, strict=True))
