"""The arguments of `load_model` that a loader needs."""

from dataclasses import dataclass

from foveate.core.errors import FoveateError, spell_option
from foveate.models.weights import WeightsFile


@dataclass(frozen=True)
class LoadRequest:
    name: str
    weights: WeightsFile | None  # None selects the library's pretrained weights
    input_size: tuple[int, int] | None
    has_class_names: bool
    has_preprocessing: bool  # both `input_size` and `normalize` were passed

    def create_load_error(self, cause: Exception) -> FoveateError:
        reason = str(cause).strip().partition("\n")[0]
        hint = "" if self.weights else f" For a local copy, pass {spell_option('--weights FILE')}."
        return FoveateError(f"Cannot load {self.name} ({reason}).{hint}")
