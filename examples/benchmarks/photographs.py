"""From camera files to answers: each cost beside its rival's, in one run, with the peak memory.

python examples/benchmarks/photographs.py --data path/to/grocery-small/train.parquet

It writes 12-megapixel JPEGs into a temporary folder, about 4 MB each. With a folder as --base it needs no network.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import camera_files
import torch
from accelerate import Accelerator
from measuring import watch
from PIL import Image
from transformers import AutoModel

from continual_prompts import (
    AutoContinualModel,
    ContinualTrainer,
    RainbowPromptConfig,
    TrainingConfig,
    get_continual_model,
)
from continual_prompts.backbones.families import stock_forward
from continual_prompts.backbones.loading import load_processor
from continual_prompts.data.batches import in_threads, worker_count
from continual_prompts.data.images.clips import SEGMENTS, load_clip
from continual_prompts.training.config import training_dtype
from continual_prompts.utils.devices import quickest_batch_size

DEVICE = Accelerator().device
BATCH_SIZE = quickest_batch_size(DEVICE)
DECODED_ALONE = 40  # images for each thread


class Bench:
    def __init__(self, options, root):
        self.options = options
        self.root = root
        self.saved = options.model and AutoContinualModel.from_pretrained(options.model, device=DEVICE)
        options.base = self.saved.method.backbone.name if self.saved else options.base
        self.base = AutoModel.from_pretrained(options.base).to(DEVICE).eval()
        self.processor = load_processor(options.base, None)
        if options.data:
            self.pictures = camera_files.real_pictures(
                options.data, options.images, self.saved and self.saved.class_names
            )
        else:
            self.pictures = camera_files.made_up_pictures(options.images)
        self.files = []

    def write_photographs(self):
        camera_files.write_photographs(self.pictures, self.root / "large", self.root / "small")
        self.files = sorted((self.root / "large").rglob("*.jpg"))
        megabytes = sum(file.stat().st_size for file in self.files) / len(self.files) / 1e6
        width, height = camera_files.LARGE
        print(f"{len(self.files)} JPEGs of {width} × {height} pixels and {megabytes:.1f} MB")

    def new_model(self):
        """Without a glance, which would be too sure of the pictures that it has learned."""
        config = RainbowPromptConfig(image_size=self.options.image_size, glance_size=0)
        return get_continual_model(self.base, config, self.processor)

    def taught(self, folder, **settings):
        model = self.new_model()
        ContinualTrainer(model, TrainingConfig(**settings)).train_task(self.root / folder)
        return model


def report(title, images, function, *arguments, rival=None):
    """Print the call's cost, and how many times as fast it is as the `rival`'s. Returns the seconds for an image."""
    load = watch(function, *arguments)
    seconds = load.seconds / images
    line = f"  {title:46}{load.seconds:8.2f} s {1 / seconds:8.1f} a second {load.megabytes:6.0f} MB"
    if load.gpu_busy is not None:
        line += f"   GPU {load.gpu_megabytes:5.0f} MB, {load.gpu_busy:4.0%} busy"
    print(f"{line}   {rival / seconds:.2f} times as fast" if rival else line, flush=True)
    return seconds


def decoding(bench):
    print("Decoding and resizing alone")
    ours = bench.new_model().preprocessing
    full_size = replace(ours, reduced_edge=None, colour_profiles=False)

    def decode(preprocessing, files, threads):
        with ThreadPoolExecutor(threads) as pool:
            for _ in pool.map(preprocessing.frames, files):
                pass

    for threads in sorted({1, worker_count()}):
        files = bench.files[: DECODED_ALONE * threads]
        rival = report(f"at full size, {threads} thread(s)", len(files), decode, full_size, files, threads)
        seconds = report(f"ours, {threads} thread(s)", len(files), decode, ours, files, threads, rival=rival)
        print(f"  images a second for each thread: {1 / seconds / threads:.1f}, against {1 / rival / threads:.1f}")


def predicting(bench):
    print("Predicting")
    model = bench.saved or bench.taught("small", steps=2)
    processor = getattr(bench.processor, "image_processor", bench.processor)

    def process(file):
        with Image.open(file) as image:
            return processor(image, return_tensors="pt").pixel_values

    @torch.no_grad()
    def plain(files, mapped):
        waiting = []
        for count, pixel_values in enumerate(mapped(process, files), 1):
            waiting.append(pixel_values)
            if len(waiting) == BATCH_SIZE or count == len(files):
                stock_forward(bench.base, torch.cat(waiting).to(DEVICE)).cpu()
                waiting.clear()

    def ahead(function, files):
        return in_threads(function, files, 2 * BATCH_SIZE)

    def ours(files, precision):
        model.predict(files, precision=precision)

    if process(bench.files[0]).shape[-1] != model.config.image_size:
        sys.exit("--image-size is not the processor's own size, so transformers would do other work than we do.")
    warm_up = bench.files[:BATCH_SIZE]
    few = bench.files[: bench.options.plain_images]
    plain(warm_up, ahead)
    rival = report("transformers' processor and forward, fp32", len(few), plain, few, map)
    report("the same, decoding on our threads", len(bench.files), plain, bench.files, ahead, rival=rival)
    for precision in bench.options.precisions:
        ours(warm_up, precision)
        report(f"ours, {precision}", len(bench.files), ours, bench.files, precision, rival=rival)
    if DEVICE.type == "cpu" and find_spec("onnxruntime"):
        predicting_in_int8(model, bench.files, rival)


def predicting_in_int8(model, files, rival):
    """The file takes one image at a time, so each thread decodes its own image and runs it."""
    from runtimes import by_onnxruntime

    answer = by_onnxruntime(model, int8=True)

    def answers(files):
        return list(in_threads(lambda file: answer([file]), files))

    answers(files[:BATCH_SIZE])
    report("ours, as an int8 ONNX file", len(files), answers, files, rival=rival)


def learning(bench):
    print(f"Learning, in {str(training_dtype('auto', 'no', DEVICE)).removeprefix('torch.')}")
    bench.taught("small", steps=2)  # a first task is slower
    seconds = {}
    for folder, title in {"small": "from small copies", "large": "from the photographs"}.items():
        trainer = ContinualTrainer(bench.new_model(), TrainingConfig(epochs=bench.options.epochs))
        seconds[folder] = report(title, len(bench.files), trainer.train_task, bench.root / folder)
        print(f"    {trainer.model.state.steps_taken} steps")
        del trainer  # or it would count towards the next one's memory
    print(f"  the photographs take {seconds['large'] / seconds['small']:.2f} times as long")


def clip(bench):
    if not find_spec("av"):
        print("The clip is skipped, since av is not installed")
        return
    import av

    path = camera_files.write_clip(bench.root / "clip.mp4", bench.pictures[0][0], bench.options.minutes)
    width, height = camera_files.CLIP_SIZE
    print(
        f"A clip of {bench.options.minutes:g} minutes, {width} × {height} pixels and {path.stat().st_size / 1e6:.0f} MB"
    )

    def in_order(path):
        with av.open(path) as container:
            count = container.streams.video[0].frames
            wanted = [int((segment + 0.5) / SEGMENTS * count) for segment in range(SEGMENTS)]
            return [frame.to_image() for index, frame in enumerate(container.decode(video=0)) if index in wanted]

    frames = []
    rival = report("decoded whole", 1, lambda: frames.append(in_order(path)))
    report("ours", 1, lambda: frames.append(load_clip(path)), rival=rival)
    print(f"  the frames are {'the same' if frames[0] == frames[1] else 'DIFFERENT'}")


CASES = {case.__name__: case for case in (decoding, predicting, learning, clip)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base", default="facebook/dinov2-small", help="a name or a folder")
    parser.add_argument("--model", help="predict with this saved model, on its base and the pictures of its classes")
    parser.add_argument("--image-size", type=int, help="default: the base's own")
    parser.add_argument("--data", type=Path, help="a Parquet file of images and labels (default: made-up pictures)")
    parser.add_argument("--images", type=int, default=200 if DEVICE.type == "cpu" else 1000)
    parser.add_argument("--plain-images", type=int, default=200, help="for the slowest rival, which has one thread")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--precisions", nargs="+", default=["fp32", "auto"], help="of predicting")
    parser.add_argument("--epochs", type=int, help="of learning (default: the method's)")
    parser.add_argument("--minutes", type=float, default=10, help="of the clip")
    options = parser.parse_args()
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"
    print(f"{device}, {worker_count()} decoding worker(s), {options.model or options.base}")
    with tempfile.TemporaryDirectory() as root:
        bench = Bench(options, Path(root))
        if options.cases != ["clip"]:
            bench.write_photographs()
        for name in options.cases:
            CASES[name](bench)


if __name__ == "__main__":
    main()
