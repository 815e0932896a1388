"""agnostic-data's batches as a PyTorch DataLoader.

Start reading at loader.py. ranks.py finds this process's share of each batch, and tensors.py moves it to the device.
accelerate.py, lightning.py, trainer.py and trl.py each fit it to one trainer. model_check.py checks a model's packing.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'{error.name} is not installed. In your clone of agnostic-data, run: pip install ".[torch]"', name=error.name
    ) from None

from agnostic_torch.attention import block_mask
from agnostic_torch.loader import Loader, dataloader
from agnostic_torch.model_check import check_packing
from agnostic_torch.trainer import TrainerMixin

__all__ = ["Loader", "TrainerMixin", "block_mask", "check_packing", "dataloader"]
