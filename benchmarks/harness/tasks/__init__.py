"""What a model is asked to do in a benchmark."""

from opweld.benchmarks.harness.tasks.base import Task
from opweld.benchmarks.harness.tasks.encoding import Denoise, DenoiseInFP8, Encode, Images
from opweld.benchmarks.harness.tasks.first_token import FirstToken
from opweld.benchmarks.harness.tasks.inference import (
    Decode,
    Generate,
    Prefill,
    PrefillInBlocksOfFP8,
    PrefillInFP8,
    Verify,
)
from opweld.benchmarks.harness.tasks.speech import Transcribe
from opweld.benchmarks.harness.tasks.training import (
    Lora,
    LoraLoss,
    LoraUnderAutocast,
    Loss,
    PackedLora,
    Train,
    TrainInFP8,
)

TASKS: dict[str, type[Task]] = {
    "prefill": Prefill,
    "prefill-fp8": PrefillInFP8,
    "prefill-fp8-block128": PrefillInBlocksOfFP8,
    "decode": Decode,
    "verify": Verify,
    "generate": Generate,
    "transcribe": Transcribe,
    "train": Train,
    "train-fp8": TrainInFP8,
    "loss": Loss,
    "lora": Lora,
    "lora-autocast": LoraUnderAutocast,
    "lora-loss": LoraLoss,
    "lora-packed": PackedLora,
    "encode": Encode,
    "images": Images,
    "first-token": FirstToken,
    "denoise": Denoise,
    "denoise-fp8": DenoiseInFP8,
}
