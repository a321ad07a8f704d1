import inspect
import pickle

import pytest
import torch
from transformers import Trainer, TrainingArguments

import assignkit as ak
from assignkit.adapters import get_attachment
from assignkit.adapters.transformers import Criterion
from tests.adapters.frameworks import DETR_NAMES, create_batch, create_detr, normalize_boxes, register_spy


def create_trainer(model, directory):
    """Return a trainer that runs two steps on two images, and logs and saves after each."""
    images, targets = create_batch(counts=(3, 1), size=(64, 64))
    labels = [{"class_labels": x["labels"], "boxes": normalize_boxes(images, x["boxes"])} for x in targets]
    settings = {"max_steps": 2, "save_steps": 1, "logging_steps": 1, "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(
        directory, optim="sgd", report_to=[], remove_unused_columns=False, **settings
    )
    return Trainer(model, arguments, lambda _: {"pixel_values": images, "labels": labels}, [0, 1])


@pytest.mark.parametrize("options", [{}, {"repeat": 2, "class_loss": "stable"}])
@pytest.mark.parametrize("name", DETR_NAMES)
@pytest.mark.slow(keep="Detr|DeformableDetr")
def test_model_trains_logs_and_resumes(name, options, tmp_path):
    model = create_detr(name, decoder_layers=2)
    for checkpoint, object_count in [(None, 8), (tmp_path / "checkpoint-1", 4)]:
        handle, trainer = ak.attach(model, **options), create_trainer(model, tmp_path)
        trainer.train(checkpoint and str(checkpoint))
        assert handle.objects == object_count and handle.progress == 0.5
    positives = options.get("repeat", 1) * getattr(model.config, "group_detr", 1)
    for row in trainer.state.log_history[:2]:
        assert [row[f"assign/{key}"] for key in ("positives", "unassigned", "rescued")] == [positives, 0, 0]


def test_resume_requires_the_same_method_and_saved_model_is_plain(tmp_path):
    trainer, checkpoint = create_trainer(model := create_detr("Detr"), tmp_path), tmp_path / "checkpoint-1"
    with register_spy("hungarian") as scenes:
        assert ak.attach(trainer, "spy") is get_attachment(model)
        ak.attach(model, "spy")  # after the Trainer was created
        scenes.clear()
        trainer.train()
    assert [scene.progress for scene in scenes] == [0.0] * 3 + [0.5] * 3  # three layers in each of two steps
    trainer.save_model(tmp_path / "model")
    assert "assignkit" not in (tmp_path / "model/config.json").read_text()
    assert type(model).from_pretrained(tmp_path / "model").state_dict().keys() == model.state_dict().keys()

    ak.attach(model, repeat=2)
    with pytest.raises(ak.InputError, match="trained with decoder=spy"):
        create_trainer(model, tmp_path).train(str(checkpoint))
    other = create_detr("Detr")
    other.loss_function = Criterion(other, repeat=2)
    with pytest.raises(ak.InputError, match="but decoder=hungarian"):
        create_trainer(other, tmp_path).train(str(checkpoint))
    ak.detach(model)
    with pytest.raises(ak.InputError, match="trained with decoder=spy"):
        create_trainer(model, tmp_path).train(str(checkpoint))

    trainer, allowed = create_trainer(model, tmp_path), torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()  # as in a process that has attached nothing
    try:
        with pytest.raises(pickle.UnpicklingError, match="AttachTheMethodBeforeResuming"):
            inspect.unwrap(Trainer.train)(trainer, str(checkpoint))
    finally:
        torch.serialization.add_safe_globals(allowed)
