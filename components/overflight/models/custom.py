"""A user-defined network, with validation of its output."""

from torch import Tensor, nn

from overflight.core.errors import InputError
from overflight.core.user_code import create_user_code_error, import_object
from overflight.models.settings import NetworkSettings


class CustomNetwork(nn.Module):
    """Wraps `family(band_count, output_count, **options)`, which maps normalised images to logits of any size."""

    def __init__(self, settings: NetworkSettings, band_count: int, output_count: int) -> None:
        super().__init__()
        self.name = settings.family
        self.outputs = output_count
        factory = import_object(self.name)
        try:
            self.network = factory(band_count, output_count, **settings.options)
        except Exception as error:  # The user's code may raise anything.
            raise create_user_code_error(
                self.name, "could not be built from (bands, classes, **options)", error
            ) from error
        if not isinstance(self.network, nn.Module):
            raise InputError(f"{self.name} returns a {type(self.network).__name__}. Return a torch.nn.Module.")

    def forward(self, image: Tensor) -> Tensor:
        try:
            logits = self.network(image)
        except Exception as error:
            raise create_user_code_error(
                self.name, f"failed on a batch of shape {tuple(image.shape)}", error
            ) from error
        if not isinstance(logits, Tensor) or logits.ndim != 4 or logits.shape[1] != self.outputs:
            description = (
                f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            )
            raise InputError(
                f"{self.name} returns {description}. Return logits, (batch, {self.outputs}, height, width)."
            )
        return logits
