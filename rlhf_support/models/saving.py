"""Saving models that work in plain transformers, and telling which update a saved policy is from."""

import json
from contextlib import suppress
from pathlib import Path

import transformers

from rlhf_support.models.speed import swapped
from rlhf_support.protocols import Model, Tokenizer


def save_model(model: Model, tokenizer: Tokenizer, update: int, folder: Path) -> None:
    # The library loads generation settings that it then refuses to save, so they are written apart. It would also
    # leave out weights that it takes to be fixed, such as Marian's positions, although they were trained.
    with swapped(vars(model), generation_config=transformers.GenerationConfig(), _keys_to_ignore_on_save=None):
        model.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
    (folder / "update.txt").write_text(f"{update}\n")


def give_own_padding(model: Model, tokenizer: Tokenizer, ends: set) -> None:
    """The stock forward reads a score at the last token that is not padding. So padding must not be one of `ends`."""
    others = [token for token in (tokenizer.pad_token_id, *tokenizer.all_special_ids) if token not in {None, *ends}]
    tokenizer.add_special_tokens({"pad_token": tokenizer.convert_ids_to_tokens(others[0]) if others else "<|pad|>"})
    if tokenizer.pad_token_id >= len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"


def model_folder(name: str | Path) -> str | Path:
    """A run folder stands for its trained model."""
    return Path(name, "model") if Path(name, "samples.jsonl").exists() else name


def saved_update(folder: Path) -> int | None:
    """Return the update at which a run's model/ was saved, or None if that cannot be told."""
    note = folder / "model" / "update.txt"
    if note.exists():
        return int(note.read_text())
    # Without that note, the model is known to be the last update's only if the run reached its end.
    done = (folder / "metrics.jsonl").read_text().count("\n")
    finished = (folder / "model").exists() and done >= planned_updates(folder)
    return done if finished else None


def planned_updates(folder: Path) -> int:
    return json.loads((folder / "config.json").read_text())["num_updates"]


def saved_when(folder: Path) -> str:
    """Say in words which update a run's model/ is from. A run that was extended may not have replaced it yet."""
    with suppress(OSError):  # Some of the folder's files may not have been kept.
        update = saved_update(folder)
        when = "an earlier update" if update is None else f"update {update}"
        if update == planned_updates(folder):
            return when
        return f"{when}. The run has not reached update {planned_updates(folder)}; --resume true would finish it"
    return "an unknown update"
