"""Ultralytics' detection trainer on a tiny network. Its files hold only the EMA."""

import os
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import torch
from PIL import Image

MODEL = """
nc: 1
reg_max: 1
backbone:
  - [-1, 1, Conv, [8, 3, 8]]
head:
  - [[0], 1, Detect, [nc]]
"""


@contextmanager
def offline():
    """Ultralytics, in a scratch folder, with its own settings and no use of the network."""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=scratch)
        import ultralytics

        switches = ("sync", "hub", "mlflow", "wandb", "tensorboard")
        ultralytics.settings.update({key: False for key in switches if key in ultralytics.settings})
        # A font that is missing is downloaded, even when nothing is drawn.
        (ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf").touch()
        yield ultralytics


def write(folder):
    steps, taken = [], []

    def count_steps(trainer):
        trainer.optimizer.register_step_post_hook(lambda *args: taken.append(None))

    with offline() as ultralytics:
        Path("images").mkdir()
        Path("labels").mkdir()
        for n in range(8):
            pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8)
            Image.fromarray(pixels.numpy()).save(f"images/{n}.png")
            Path(f"labels/{n}.txt").write_text("0 0.5 0.5 0.6 0.6\n")
        Path("data.yaml").write_text("train: images\nval: images\nnames: [thing]\n")
        Path("tiny.yaml").write_text(MODEL)
        model = ultralytics.YOLO("tiny.yaml", task="detect")
        model.add_callback("on_train_start", count_steps)
        model.add_callback("on_model_save", lambda trainer: steps.append(len(taken)))
        model.train(
            data="data.yaml",
            project=str(folder.parent),
            name=folder.name,
            exist_ok=True,
            epochs=3,
            save_period=1,
            imgsz=32,
            batch=2,
            nbs=2,
            optimizer="SGD",
            lr0=0.05,
            warmup_epochs=0,
            workers=0,
            device="cpu",
            pretrained=False,
            amp=False,
            plots=False,
        )
        saves = []
        for epoch, step in enumerate(steps):
            path = f"weights/epoch{epoch}.pt"
            saves.append((path, step, epoch, ultralytics.YOLO(folder / path).model.state_dict()))
    note = "The mean is of the float16 EMA: the files hold no raw weights."
    return {"version": ultralytics.__version__, "note": note}, saves


def load(path):
    with offline() as ultralytics:
        return ultralytics.YOLO(path).model.state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
