"""Opens exports as someone would who has no ema-trainer: `python opening.py KIND FOLDER ...`.

It saves what each model computes as FOLDER.pt.
"""

import sys
from pathlib import Path

import torch


def photos():
    from PIL import Image

    files = sorted(Path("photos/test").glob("*/*"))
    return [Image.open(file).convert("RGB") for file in files], [f.parent.name for f in files]


def timm_model(folder):
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pictures, labels = photos()
    logits = model(torch.stack([transform(picture) for picture in pictures]))
    return logits, torch.tensor([model.pretrained_cfg["label_names"].index(n) for n in labels])


def image_model(folder):
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    pictures, labels = photos()
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt")
    return model(**inputs).logits, torch.tensor([model.config.label2id[n] for n in labels])


def language_model(folder, library="transformers", kind="AutoModelForCausalLM"):
    import transformers

    model = getattr(__import__(library), kind).from_pretrained(folder).eval()
    question = [{"role": "user", "content": "2 and 3?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.apply_chat_template(question, return_dict=True, return_tensors="pt")
    return tokens["input_ids"], model(input_ids=tokens["input_ids"]).logits


def adapter(folder):
    return language_model(folder, "peft", "AutoPeftModelForCausalLM")


def pipeline(folder):
    import diffusers

    draw = diffusers.DiffusionPipeline.from_pretrained(folder)
    seeded = torch.Generator().manual_seed(0)
    pictures = draw(batch_size=4, generator=seeded, num_inference_steps=3, output_type="np").images
    return torch.from_numpy(pictures).permute(0, 3, 1, 2)


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["ema", "tasks", "trainer"]))  # so that importing them fails
    with torch.no_grad():
        for kind, folder in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
            torch.save(globals()[kind](folder), f"{folder}.pt")
