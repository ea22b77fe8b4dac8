"""Exports three published classifiers as Optimum lays them out, and compares predictions.

python -m benchmarks.hugging_face IMAGES FOLDER

DINOv2 has no head, so it gets a linear one that is fitted to the class means of the training
images. Each model then runs on 48 test images, in saecli with no flags and in transformers.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download

import saecli
from saecli.models.classifier import OnnxClassifier

NAMES = ("google/vit-base-patch16-224", "microsoft/resnet-50", "facebook/dinov2-small")
HEAD_CLASSES, HEAD_IMAGES, TEST_IMAGES = 10, 80, 48


def photos(images):
    return [images.open(index) for index in range(len(images))]


@torch.no_grad()
def fit_head(model, processor, train):
    train = train.select(train.labels < HEAD_CLASSES).sample(HEAD_IMAGES, 0)
    model.classifier = torch.nn.Identity()
    features = model(**processor(photos(train), return_tensors="pt")).logits
    means = torch.stack([features[train.labels == label].mean(0) for label in range(HEAD_CLASSES)])
    weight = F.normalize(means - means.mean(0))
    model.classifier = torch.nn.Linear(weight.shape[1], HEAD_CLASSES)
    model.classifier.load_state_dict({"weight": weight, "bias": -weight @ means.mean(0)})
    model.config.id2label = dict(enumerate(train.class_names[:HEAD_CLASSES]))


def export(name, source, folder):
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    if len(model.config.id2label) == 2:  # the library's placeholder
        fit_head(model, processor, saecli.load_images(source, "train"))
    model.config.save_pretrained(folder)
    shutil.copy(hf_hub_download(name, "preprocessor_config.json"), folder)
    axes = {"pixel_values": dict(enumerate(("batch_size", "num_channels", "height", "width")))}
    names = {"input_names": ["pixel_values"], "output_names": ["logits"], "dynamic_axes": axes}
    torch.onnx.export(
        model, (torch.rand(2, 3, 224, 224),), folder / "model.onnx", dynamo=False, **names
    )
    return transformers.pipeline("image-classification", model, image_processor=processor)


def main():
    source, root = sys.argv[1:]
    test = saecli.load_images(source).sample(TEST_IMAGES, 0)
    for name in NAMES:
        pipeline = export(name, source, folder := Path(root, name.partition("/")[2]))
        theirs = [found[0]["label"] for found in pipeline(photos(test))]
        model = OnnxClassifier(saecli.find_models(folder)[0])
        pixels = test.fitted_by(model.io.geometry).read(np.arange(len(test)), model.signature.size)
        ours = [model.names()[output] for output in model.decide(model.outputs(pixels))]
        same = sum(own.endswith(other) for own, other in zip(ours, theirs, strict=True))
        print(f"{name}: {same} of {len(test)} predictions are equal.", *model.sources(), flush=True)


if __name__ == "__main__":
    main()
