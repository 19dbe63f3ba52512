"""Whether a calibrated threshold keeps its promise on other images, and how well unknown classes are told.

python examples/benchmarks/thresholds.py path/to/test.parquet --model MODEL_DIR
python examples/benchmarks/thresholds.py path/to/test.parquet --two-classes path/to/train.parquet
python examples/benchmarks/thresholds.py --simulate
"""

import argparse
import random
import statistics

import torch
from transformers import AutoModel

from continual_prompts import (
    AutoContinualModel,
    ContinualTrainer,
    RainbowPromptConfig,
    get_continual_model,
    load_images,
)
from continual_prompts.evaluation.thresholds import widest_limits
from continual_prompts.utils.metrics import auroc, sureness

HALVES = 20
PAIRS = 5
TRIALS = 10_000


def judged(model, images):
    """Each image's top score, its distance, and whether its class was taught."""
    parts = []
    for start in range(0, len(images), 16):
        batch = [images.image(index) for index in range(start, min(start + 16, len(images)))]
        with torch.no_grad():
            logits, distances, _ = model.predictor.answer(model.preprocess(batch).to(model.device))
        parts.append(torch.stack([logits.softmax(dim=1).amax(dim=1), distances]).cpu())
    return *torch.cat(parts, dim=1), torch.tensor([label in model.class_names for label in images.labels])


def promises(trainer, images, max_error):
    outcomes = []
    for seed in range(HALVES):
        half = set(random.Random(seed).sample(images.rows, len(images) // 2))
        try:
            trainer.calibrate(images.where(row in half for row in images.rows), max_error)
        except ValueError:
            continue
        outcomes.append(trainer.evaluate(images.where(row not in half for row in images.rows)).calibrated)
    print(f"At most {max_error:.0%} errors: refused on {HALVES - len(outcomes)} of {HALVES} halves", end="")
    if outcomes:
        held = sum(outcome.error <= max_error for outcome in outcomes)
        error, coverage = (statistics.fmean(getattr(one, name) for one in outcomes) for name in ("error", "coverage"))
        print(f", held on {held}; mean error {error:.1%} and coverage {coverage:.1%}", end="")
    print(flush=True)


def saved_model(options, test):
    trainer = ContinualTrainer(AutoContinualModel.from_pretrained(options.model))
    scores, distances, is_taught = judged(trainer.model, test)
    if not is_taught.all():
        for name, values in {"score": scores, "distance": -distances, "both": sureness(scores, distances)}.items():
            print(f"Unknown AUROC by {name}: {auroc(values[is_taught], values[~is_taught]):.1%}")
    print(f"At most 10% errors, on all images: coverage {trainer.calibrate(test, 0.1).coverage:.1%}")
    for max_error in (0.02, 0.05, 0.1):
        promises(trainer, test.where(is_taught.tolist()), max_error)


def two_class_models(options, test):
    train = load_images(options.two_classes)
    base = AutoModel.from_pretrained(options.base)
    for seed in range(PAIRS):
        pair = random.Random(seed).sample(train.class_names, 2)
        trainer = ContinualTrainer(get_continual_model(base, RainbowPromptConfig(image_size=112)))
        trainer.train_task(train.where(label in pair for label in train.labels))
        scores, distances, is_taught = judged(trainer.model, test)
        limit = distances[is_taught].quantile(0.9, interpolation="higher")
        report = trainer.calibrate(test.where(is_taught.tolist()), max_error=0.15)
        is_accepted = trainer.model.state.acceptance.accepts(scores, distances)
        print(
            f"{pair}: keeping 90% of its own images by distance, it accepts "
            f"{(distances[~is_taught] <= limit).float().mean():.1%} of the others. Calibrated on its own, it keeps "
            f"{report.coverage:.1%} and accepts {is_accepted[~is_taught].float().mean():.1%}.",
            flush=True,
        )


def simulate():
    """Every pair of limits errs a hair too often, so any that passes is a false promise."""
    generator = torch.Generator().manual_seed(0)
    for images, max_error in [(30, 0.1), (200, 0.3), (1000, 0.05)]:
        false_promises = 0
        for _ in range(TRIALS):
            scores, distances, luck = torch.rand(3, images, generator=generator)
            is_right = luck > 1.001 * max_error
            false_promises += widest_limits(scores, distances, is_right, luck >= 0, max_error) is not None
        print(f"{images} images, at most {max_error:.0%} errors: {false_promises / TRIALS:.1%} false promises")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", nargs="?")
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", help="a saved model; the images of classes that it lacks are the unknown ones")
    subject.add_argument("--two-classes", metavar="TRAIN", help="learn random pairs of these classes")
    subject.add_argument("--simulate", action="store_true", help="count false promises in the hardest case")
    parser.add_argument("--base", default="facebook/dinov2-small")
    options = parser.parse_args()
    if options.simulate:
        return simulate()
    (saved_model if options.model else two_class_models)(options, load_images(options.test))


if __name__ == "__main__":
    main()
