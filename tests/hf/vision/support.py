import copy

import torch
import transformers

import opweld
from opweld.benchmarks.accuracy.tiny_vision_language import MODELS, VOCABULARY, prompts_for
from tests.graph_passes.harness import ALWAYS


def tiny_vision_language_model(family, device, attention="sdpa", settings=None):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings or MODELS[family]))
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    # Near-uniform attention would hide a wrong boundary between images.
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.05)
    model.generation_config.suppress_tokens = list(range(VOCABULARY - 5, VOCABULARY))
    return model.to(device).eval()


def twins(family, device, options=ALWAYS, **settings):
    plain = tiny_vision_language_model(family, device, **settings)
    return opweld.accelerate(copy.deepcopy(plain), options=options), plain


def prompts(model, rows, new=3):
    inputs = {name: tensor.to(model.device) for name, tensor in prompts_for(model.config, rows).items()}
    return inputs | ({"min_new_tokens": new, "max_new_tokens": new} if new else {})
