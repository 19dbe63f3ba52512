"""Teach a trained model its misclassified images one at a time, and see whether its scores still match its accuracy.

The corrections come from every other test image, and the figures from the rest:
python examples/benchmarks/corrections.py MODEL_DIR path/to/test.parquet
"""

import argparse
import statistics

from continual_prompts import AutoContinualModel, ContinualTrainer, load_images


def answers(model, images):
    """Whether each image's answer is right, and its score."""
    predictions = model.predict([images.image(row) for row in range(len(images))])
    is_right = [best["label"] == label for (best,), label in zip(predictions, images.labels, strict=True)]
    return is_right, [best["score"] for (best,) in predictions]


def report(title, model, images):
    is_right, scores = answers(model, images)
    print(f"{title}: accuracy {statistics.fmean(is_right):.1%}, mean top score {statistics.fmean(scores):.1%}")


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
    trainer = ContinualTrainer(model)
    for correction in chosen:
        trainer.train_task(seen.where(row == correction for row in range(len(seen))))
    report(f"after {len(chosen)} corrections", model, measured)


if __name__ == "__main__":
    main()
