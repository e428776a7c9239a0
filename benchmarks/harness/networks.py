"""The benchmarks' models: those of the other commands, and named ones that take images, audio or latents."""

import copy
import enum
from typing import Any

import torch
import transformers

from opweld.benchmarks.harness.forking import hidden
from opweld.hf.configurations import (
    DIFFUSION_CONFIGURATIONS,
    SPEECH_CONFIGURATIONS,
    VISION_CONFIGURATIONS,
    VISION_LANGUAGE_CONFIGURATIONS,
)
from opweld.hf.models import is_decoder, load_config, load_model, random_model

DTYPE = torch.bfloat16
_NOT_OF_TEXT = (
    (VISION_CONFIGURATIONS, "AutoModel"),
    (SPEECH_CONFIGURATIONS, "AutoModelForSpeechSeq2Seq"),
    (VISION_LANGUAGE_CONFIGURATIONS, "AutoModelForImageTextToText"),
)


class Kind(enum.Enum):
    DECODER = "a causal language model"
    ENCODER = "an encoder"
    """With or without a decoder after it."""
    SPEECH = "a speech model"
    VISION = "a vision model"
    VISION_LANGUAGE = "a vision-language model"
    DIFFUSION = "a diffusion model"


def kind_of(name: str) -> Kind:
    if name in DIFFUSION_CONFIGURATIONS:
        return Kind.DIFFUSION
    if name in VISION_CONFIGURATIONS:
        return Kind.VISION
    if name in SPEECH_CONFIGURATIONS:
        return Kind.SPEECH
    if name in VISION_LANGUAGE_CONFIGURATIONS:
        return Kind.VISION_LANGUAGE
    with hidden("fla"):
        return Kind.DECODER if is_decoder(load_config(name)) else Kind.ENCODER


def load(name: str, device: torch.device) -> Any:
    """On the meta device this is an outline, for which no weights are read."""
    if name in DIFFUSION_CONFIGURATIONS:
        import diffusers

        class_name, settings = DIFFUSION_CONFIGURATIONS[name]
        model_class = getattr(diffusers, class_name)
        with device:
            return torch.nn.Module.to(model_class(**settings), DTYPE).eval()
    for configurations, auto_class in _NOT_OF_TEXT:
        if name in configurations:
            config = transformers.AutoConfig.for_model(**copy.deepcopy(configurations[name]))
            with device:
                return getattr(transformers, auto_class).from_config(config, dtype=DTYPE).eval()
    # transformers takes FLA's kernels wherever they are installed. Here only a contender that has imported them does.
    with hidden("fla"):
        if device.type == "meta":
            return random_model(load_config(name), device, DTYPE)
        return load_model(name, device, DTYPE)
