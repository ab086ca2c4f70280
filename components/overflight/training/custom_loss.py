"""A user-defined loss, with validation of its output."""

from torch import Tensor, nn

from overflight.core.errors import InputError
from overflight.core.user_code import create_user_code_error, import_object


class CustomLoss(nn.Module):
    """Wraps the import path `name`: a function of logits and masks, or a class with such callable instances."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        loss_object = import_object(name)
        try:
            self.function = loss_object() if isinstance(loss_object, type) else loss_object
        except Exception as error:  # The user's code may raise anything.
            raise create_user_code_error(name, "could not be built without arguments", error) from error

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        try:
            loss = self.function(logits, masks)
        except Exception as error:
            raise create_user_code_error(
                self.name, "failed on (logits, masks), where 255 marks ignored pixels", error
            ) from error
        if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
            raise InputError(f"{self.name} must return a scalar tensor with requires_grad=True.")
        return loss
