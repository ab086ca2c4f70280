"""Lookup of timm's pretrained configuration by encoder name."""

import difflib
from itertools import cycle, islice
from typing import Any

import timm
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

from overflight.core.errors import InputError


def get_input_normalisation(encoder: str | None, band_count: int) -> tuple[list[float], list[float]]:
    """Return the mean and standard deviation that `encoder` expects, from 0 to 1, for each of `band_count` bands.

    The RGB values are cycled, as timm cycles the first layer's weights.
    """
    config = get_encoder_config(encoder)
    return list(islice(cycle(config.mean), band_count)), list(islice(cycle(config.std), band_count))


def get_encoder_config(name: str | None) -> Any:
    """Return timm's `PretrainedCfg` for the encoder `name`, or raise `InputError` with similar names."""
    if name is None:
        return timm.models.PretrainedCfg()
    source, _, location = name.partition(":")
    if location:
        load_config = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        try:
            config = load_config(location)[0]
        except Exception as error:  # The errors of timm and huggingface_hub share no base class.
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"the encoder '{name}' has no readable config.json of timm ({reason}).") from error
        return timm.models.PretrainedCfg(**{key: config[key] for key in ("mean", "std") if key in config})
    try:
        if timm.is_model(name):
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        pass  # A known architecture with an unknown tag after its dot.
    suggestions = ", ".join(difflib.get_close_matches(name, timm.list_models(pretrained=True), n=4, cutoff=0.4))
    raise InputError(f"'{name}' is not a timm encoder. Any of timm.list_models() is allowed, such as: {suggestions}")
