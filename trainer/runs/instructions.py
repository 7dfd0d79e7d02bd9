"""The README of an exported classifier, whose code treats a picture exactly as the run did."""

import inspect
import json
from pathlib import Path
from typing import Any

from tasks.preprocessing import OPENING

_PAGE = """# A classifier of pictures

This code prepares a picture as it was prepared when the model was scored, and prints its class.

```python
import warnings
from pathlib import Path

import numpy as np
import {library}
from PIL import Image, ImageOps
{imports}
folder = {folder}  # this folder


{opening}

picture = open_picture("photo.jpg"){grey}
{predicting}
```
"""

_TIMM = """model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
logits = model(transform(picture)[None])
print(model.pretrained_cfg["label_names"][logits.argmax()])"""

_TRANSFORMERS = """model = transformers.AutoModelForImageClassification.from_pretrained(folder)
processor = transformers.AutoImageProcessor.from_pretrained(folder)
logits = model(**processor(picture, return_tensors="pt")).logits
print(model.config.id2label[int(logits.argmax())])"""


def write(library: str, metadata: dict[str, Any], folder: Path, name: str) -> bool:
    """Returns whether the model is such a classifier. `name` is what the folder will be called."""
    if library not in ("timm", "transformers") or not {"label_names", "mean"} <= metadata.keys():
        return False
    channels, height, width = metadata["input_size"]
    predicting, imports = _TIMM if library == "timm" else _TRANSFORMERS, ""
    if library == "transformers" and metadata["crop_mode"] == "center" and height == width:
        imports = "from torchvision.transforms.functional import center_crop, resize\n"
        scaled = f"resize(picture, [{height}], Image.Resampling.BICUBIC)"
        why = "the processor's own crop may be a pixel off"
        predicting = f"picture = center_crop({scaled}, [{height}])  # {why}\n{predicting}"
    page = _PAGE.format(
        library=library,
        imports=imports,
        folder=json.dumps(name, ensure_ascii=False),
        opening="\n\n".join(inspect.getsource(function) for function in OPENING),
        grey='.convert("L")' if channels == 1 else "",
        predicting=predicting,
    )
    (folder / "README.md").write_text(page, encoding="utf-8")
    return True
