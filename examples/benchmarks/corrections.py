"""Correct a trained model's mistakes one at a time, each with a save, and see what that costs and changes.

The corrections come from every other test image, and the figures from the rest:
python examples/benchmarks/corrections.py MODEL_DIR path/to/test.parquet
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from continual_prompts import AutoContinualModel, load_images


def answers(model, images):
    """Whether each image's answer is right, and its score."""
    predictions = model.predict([images.image(row) for row in range(len(images))])
    is_right = [best["label"] == label for (best,), label in zip(predictions, images.labels, strict=True)]
    return is_right, [best["score"] for (best,) in predictions]


def report(title, model, images):
    is_right, scores = answers(model, images)
    print(f"{title}: accuracy {statistics.fmean(is_right):.1%}, mean top score {statistics.fmean(scores):.1%}")


def files_in(folder):
    return {(path, path.stat().st_mtime_ns): path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()}


def correct(model, folder, image, label):
    """The CPU seconds, and the bytes written."""
    before = files_in(folder)
    started = time.process_time()
    model.add_examples([(image, label)])
    model.save_pretrained(folder)
    seconds = time.process_time() - started
    return seconds, sum(size for file, size in files_in(folder).items() if file not in before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--corrections", type=int, default=50)
    options = parser.parse_args()

    model = AutoContinualModel.from_pretrained(options.model)
    images = load_images(options.data)
    seen, measured = (images.where(row % 2 == half for row in range(len(images))) for half in (0, 1))
    report("before", model, measured)

    is_right, _ = answers(model, seen)
    wrong = [row for row in range(len(seen)) if not is_right[row]]
    chosen = wrong[:: max(1, len(wrong) // options.corrections)][: options.corrections]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = AutoContinualModel.from_pretrained(folder)
        seconds, written = zip(
            *(correct(model, folder, seen.image(row), seen.labels[row]) for row in chosen), strict=True
        )
    report(f"after {len(chosen)} corrections", model, measured)
    report("the corrected images themselves", model, seen.where(row in chosen for row in range(len(seen))))
    print(
        f"CPU seconds: {seconds[0]:.2f} for the first after loading, and a median of {statistics.median(seconds):.2f}"
    )
    print(f"Written: at most {max(written) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
