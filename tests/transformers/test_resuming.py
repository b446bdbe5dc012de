"""Which folder a Trainer resumes from."""

import pytest
import torch
import transformers as hf

from mmweights import load_flat
from mmweights.store.checkpoint import RECENT
from mmweights.transformers import attach


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def first_step_of(run, resume, last_step, mirror):
    began = []

    class Stops(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            began.append(state.global_step)

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step >= last_step

    args = hf.TrainingArguments(run, max_steps=99, save_steps=1, use_cpu=True, disable_tqdm=True)
    data = [{"x": torch.ones(2)}] * 8
    trainer = hf.Trainer(Model(2, 1), args, train_dataset=data, callbacks=[Stops()])
    attach(trainer, mirror=mirror)
    trainer.train(resume)
    return began[0]


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_roll_back_holds_however_many_later_folders_stay(run, tmp_path, is_mirrored):
    mirror = tmp_path / "mirror" if is_mirrored else None
    first_step_of(run, None, RECENT + 4, mirror)
    assert first_step_of(run, str(run / "checkpoint-2"), 3, mirror) == 2
    assert load_flat(Model(2, 1), None, run).step == 3
    assert first_step_of(run, True, 4, mirror) == 3
