"""A folder of images, a folder a class, as a .npz file of a frozen encoder's embeddings.

pip install torch transformers pillow      # in an environment of its own, if you like
python examples/embed_images.py FOLDER embeddings.npz
python run.py compare --dataset=embeddings.npz
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModel

MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], "float32")  # ImageNet's.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--side", type=int, default=224, help="pixels; a multiple of 14")
options = parser.parse_args()
known = Image.registered_extensions()
paths = [path for path in sorted(options.folder.glob("*/*")) if path.suffix.lower() in known]
if not paths or options.output.exists():
    parser.error("the folder must hold CLASS/IMAGE files, and the output must be a new file")


def pixels(path):
    with Image.open(path) as image:
        square = ImageOps.exif_transpose(image).convert("RGB").resize((options.side,) * 2)
    return ((np.asarray(square, "float32") / 255 - MEAN) / STD).transpose(2, 0, 1)


encoder = AutoModel.from_pretrained("facebook/dinov2-small", use_safetensors=True).eval()
embeddings = []
with torch.no_grad():
    for start in range(0, len(paths), 32):
        batch = np.stack([pixels(path) for path in paths[start : start + 32]])
        embeddings.append(encoder(torch.from_numpy(batch)).pooler_output.numpy())
with options.output.open("xb") as file:
    np.savez(file, x=np.concatenate(embeddings), y=[path.parent.name for path in paths])
