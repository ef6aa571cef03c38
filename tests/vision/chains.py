"""Random files and random chains of steps, and what comes of them in every detail."""

import io
import random
import warnings

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
FORMS = {
    "444": ("RGB", "JPEG", {"subsampling": 0}),
    "422": ("RGB", "JPEG", {"subsampling": 1}),
    "420": ("RGB", "JPEG", {"subsampling": 2, "dpi": (72, 72), "comment": "a note"}),
    "progressive": ("RGB", "JPEG", {"progressive": True}),
    "restarts": ("RGB", "JPEG", {"restart_marker_blocks": 3, "optimize": True}),
    "stored as RGB": ("RGB", "JPEG", {"keep_rgb": True}),
    "grey": ("L", "JPEG", {}),
    "CMYK": ("CMYK", "JPEG", {}),
    "PNG": ("RGB", "PNG", {"dpi": (96, 96)}),
    "palette": ("P", "PNG", {}),
    "alpha": ("RGBA", "PNG", {}),
    "colour key": ("RGB", "PNG", {"transparency": (1, 2, 3)}),
}
SAMPLINGS = ("411", "440")
DAMAGES = ("cut", "cut and ended", "padded", "empty", "header")


def picture(rng, width, height):
    noise = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), rng.choice([0, 3]))


def encoded(image, form):
    if form in SAMPLINGS:  # Pillow cannot write these.
        import simplejpeg

        return simplejpeg.encode_jpeg(np.asarray(image), colorsubsampling=form)
    mode, container, options = FORMS[form]
    image.convert(mode).save(file := io.BytesIO(), container, **options)
    return file.getvalue()


def damaged(data, damage):
    return {
        "cut": data[: -len(data) // 4],
        "cut and ended": data[: -len(data) // 8] + b"\xff\xd9",
        "padded": data + bytes(9),
        "empty": b"",
        "header": data[:24] + bytes(40) + data[64:],
    }[damage]


def write_files(folder, count=150):
    rng, forms = random.Random(0), [*FORMS, *SAMPLINGS]
    for number in range(count):
        sides = [1, 1] if number < len(forms) else [int(2 ** rng.uniform(rng.choice([0, 4, 5]), 7.5)) for _ in "wh"]
        data = encoded(picture(rng, *sides), forms[number % len(forms)])
        path = folder / str(number % 3) / f"{number:03}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(damaged(data, DAMAGES[number // 11 % 5]) if number % 11 == 10 else data)
    return folder


class Watcher:
    """A user's step. It notes all that it can see of its input, and draws from the generator."""

    def __init__(self, log):
        self.log = log

    def __call__(self, value):
        self.log.append((details(value), torch.rand(1).item(), random.random()))
        return value


def _subclass(tv, log):
    class RandomHorizontalFlip(tv.RandomHorizontalFlip):
        def forward(self, value):
            return super().forward(Watcher(log)(value))

    return RandomHorizontalFlip()


def _hooked(tv, log):
    step = tv.RandomVerticalFlip()
    step.register_forward_pre_hook(lambda module, inputs: Watcher(log)(inputs))
    return step


def image_step(rng, tv, log):
    side, size = rng.randint(1, 70), (rng.randint(1, 70), rng.randint(1, 70))
    mode = InterpolationMode(rng.choice(["bilinear", "bilinear", "bicubic", "bicubic", "nearest", "lanczos"]))
    warp = {"interpolation": InterpolationMode(rng.choice(["nearest", "bilinear"])), "fill": rng.choice([0, (9, 8, 7)])}
    makers = [
        *[lambda: tv.RandomResizedCrop(rng.choice([side, size]), interpolation=mode)] * 4,
        *[lambda: tv.Resize(rng.choice([side, size]), mode)] * 3,
        lambda: tv.Resize(side, mode, max_size=side + 9),
        *[lambda: tv.CenterCrop(rng.choice([side, size]))] * 2,
        lambda: tv.RandomCrop(size, rng.choice([None, 4]), rng.random() < 0.7, 7, rng.choice(["constant", "reflect"])),
        *[tv.RandomHorizontalFlip, tv.RandomVerticalFlip] * 2,
        *[lambda: tv.ColorJitter(0.8, 0.8, 0.8, 0.4)] * 2,
        lambda: tv.Grayscale(rng.choice([1, 3])),
        lambda: tv.RandomGrayscale(0.5),
        lambda: tv.GaussianBlur(rng.choice([3, 23, (5, 9)])),
        *[lambda: tv.RandAugment(3, rng.randrange(31), **warp)] * 2,
        lambda: tv.TrivialAugmentWide(**warp),
        tv.AutoAugment,
        lambda: tv.RandomRotation(40, expand=rng.random() < 0.3, **warp),
        lambda: tv.RandomAffine(20, (0.2, 0.2), (0.7, 1.3), 10, **warp),
        lambda: rng.choice([tv.RandomAdjustSharpness(1.7), tv.RandomPosterize(3), tv.RandomSolarize(100.5)]),
        lambda: rng.choice([tv.RandomAutocontrast(), tv.RandomEqualize(), tv.RandomInvert(), tv.Pad(2)]),
        lambda: tv.RandomApply([image_step(rng, tv, log) for _ in range(2)], 0.7),
        lambda: tv.Compose([image_step(rng, tv, log) for _ in range(2)]),
        lambda: rng.choice([Watcher(log), tv.Lambda(Watcher(log)), _subclass(tv, log), _hooked(tv, log)]),
        lambda: Watcher(log),
        lambda: lambda value: Watcher(log)(value),
    ]
    return rng.choice(makers)()


def tensor_steps(rng, tv, log):
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16])
    statistics = rng.choice(
        [(MEAN, STD), ((0.5,), (0.25,)), (torch.tensor(MEAN), torch.tensor(STD)), (MEAN, [1, 0, 1])]
    )
    convert = v2.ToDtype(dtype, scale=rng.random() < 0.8) if tv is v2 else tv.ConvertImageDtype(dtype)
    to_bytes = v2.ToImage() if tv is v2 and rng.random() < 0.7 else tv.PILToTensor()
    between = [image_step(rng, tv, log)] if rng.random() < 0.3 else []
    steps = rng.choice([[tv.ToTensor()], [np.array, tv.ToTensor()], [to_bytes, *between, convert], [to_bytes]])
    after = [tv.Normalize(*statistics, inplace=rng.random() < 0.3), tv.RandomErasing(), Watcher(log), v2.ToPureTensor()]
    return steps + [step for step, chance in zip(after, (0.8, 0.3, 0.2, 0.2), strict=True) if rng.random() < chance]


def chain(seed, log):
    rng = random.Random(seed)
    tv = rng.choice([v1, v2])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # v2 deprecates ToTensor.
        steps = [image_step(rng, tv, log) for _ in range(rng.randint(1, 4))]
        return tv.Compose(steps + (tensor_steps(rng, tv, log) if rng.random() < 0.8 else []))


def details(value):
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, dict(value.info), value.tobytes()
    if isinstance(value, torch.Tensor):
        memory = value.as_subclass(torch.Tensor).clone(memory_format=torch.contiguous_format).view(-1)
        return type(value), value.dtype, value.shape, value.stride(), memory.view(torch.uint8).numpy().tobytes()
    return [details(each) for each in value] if isinstance(value, (list, tuple)) else value


def outcome(call, *arguments):
    """The result or the error, and the generators' states after it."""
    try:
        result = details(call(*arguments))
    except Exception as error:
        result = type(error), str(error)
    return result, torch.get_rng_state().numpy().tobytes(), random.getstate()
