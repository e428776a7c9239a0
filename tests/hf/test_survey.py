"""What the survey tells apart, on a model of torch's own modules."""

import pytest
import torch
from torch import nn

from opweld.hf.survey import survey

pytestmark = [pytest.mark.newest, pytest.mark.no_device]

REGISTRATIONS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]


def hook(*_):
    pass


def transformers_hook(*_):
    pass


transformers_hook.__module__ = "transformers.utils"


def new_model():
    block = nn.ModuleDict({"first": nn.Linear(4, 4), "second": nn.Linear(4, 4), "absent": None})
    block.register_buffer("table", torch.zeros(4, 4))
    return nn.ModuleDict({"block": block})


CHANGES = {
    "shape": lambda block: setattr(block.first.weight, "data", torch.zeros(8, 4)),
    "dtype": lambda block: block.second.half(),
    "device": lambda block: block.second.to("meta"),
    "strides": lambda block: setattr(block.first.weight, "data", torch.zeros(4, 4).mT),
    "buffer": lambda block: setattr(block, "table", torch.zeros(4, 8)),
    "tie": lambda block: setattr(block.second, "weight", block.first.weight),
    "shared module": lambda block: setattr(block, "second", block.first),
    "no bias": lambda block: setattr(block.first, "bias", None),
    "class": lambda block: setattr(block.first, "__class__", type("Other", (nn.Linear,), {})),
    "new module": lambda block: setattr(block, "absent", nn.ReLU()),
    "mode": lambda block: block.second.eval(),
    "checkpointing": lambda block: setattr(block, "gradient_checkpointing", True),
    "hook": lambda block: block.first.register_forward_hook(transformers_hook),
    "two hooks": lambda block: [block.first.register_forward_hook(transformers_hook) for _ in range(2)],
    "hook elsewhere": lambda block: block.second.register_forward_hook(transformers_hook),
}


def test_each_change_has_a_key_of_its_own():
    surveys = {"none": survey(new_model())}
    for name, change in CHANGES.items():
        model = new_model()
        assert survey(model) == surveys["none"]
        change(model.block)
        surveys[name] = survey(model)
    assert len({found.key for found in surveys.values()}) == len(surveys), surveys
    assert not any(found.obstacle or found.is_observed for found in surveys.values())


@pytest.mark.parametrize("kind", REGISTRATIONS)
def test_a_hook_is_an_obstacle_unless_it_is_the_models_own(kind):
    model = new_model()
    before = survey(model)
    with getattr(model.block.second, f"register_{kind}")(hook):
        assert survey(model)[1:] == ("block.second has a hook", True)
    with getattr(model, f"register_{kind}")(hook):
        assert survey(model) == (before.key, None, True)
    assert survey(model) == before


def test_a_hook_for_all_modules_is_an_obstacle():
    with nn.modules.module.register_module_forward_hook(hook):
        assert survey(new_model())[1:] == ("a hook is registered for all modules", True)


def test_a_replaced_forward_observes_unless_it_is_the_models_own():
    model = new_model()
    before = survey(model)
    model.forward = hook
    assert survey(model) == before
    model.block.first.forward = hook
    assert survey(model) == (before.key, None, True)


def test_a_module_may_hold_its_parent():
    model = new_model()
    model.block.first.owner = model
    model.register_forward_hook(hook)
    assert survey(model)[1:] == (None, True)
