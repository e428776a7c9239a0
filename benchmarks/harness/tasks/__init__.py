"""What a model is asked to do in a benchmark."""

from opweld.benchmarks.harness.tasks.base import Task
from opweld.benchmarks.harness.tasks.encoding import Denoise, Encode, Images
from opweld.benchmarks.harness.tasks.inference import Decode, Generate, Prefill, PrefillInFP8, Verify
from opweld.benchmarks.harness.tasks.training import Lora, LoraUnderAutocast, Loss, PackedLora, Train

TASKS: dict[str, type[Task]] = {
    "prefill": Prefill,
    "prefill-fp8": PrefillInFP8,
    "decode": Decode,
    "verify": Verify,
    "generate": Generate,
    "train": Train,
    "loss": Loss,
    "lora": Lora,
    "lora-autocast": LoraUnderAutocast,
    "lora-packed": PackedLora,
    "encode": Encode,
    "images": Images,
    "denoise": Denoise,
}
