"""The trainable models. Each combines networks, a `ModelConfig` and a schedule of training tasks."""

from train.models.model import Model
from train.models.polar import AccurateModel, FastModel
from train.models.rfnet import RfNetModel
from train.models.spectral import SpectralModel
from train.models.vggdet import VggDetModel

MODELS: dict[str, type[Model]] = {
    model_class.name: model_class for model_class in (FastModel, AccurateModel, RfNetModel, VggDetModel, SpectralModel)
}
