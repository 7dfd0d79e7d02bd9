"""The Hugging Face Trainer on a tiny GPT-2, whose embeddings are tied."""

from contextlib import chdir
from copy import deepcopy

import torch


def write(folder):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    saves = []

    class Record(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            step = state.global_step
            saves.append((f"checkpoint-{step}", step, state.epoch, deepcopy(model.state_dict())))

    with chdir(folder):
        args = transformers.TrainingArguments(
            output_dir=".",
            num_train_epochs=2,
            per_device_train_batch_size=2,
            learning_rate=0.05,
            save_steps=4,
            logging_steps=2,
            report_to="none",
            use_cpu=True,
        )
        data = [{"input_ids": row, "labels": row} for row in torch.randint(8, (12, 4))]
        trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[Record()])
        trainer.train()
        trainer.save_model()
    return {"version": transformers.__version__}, saves


def load(path):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path).state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
