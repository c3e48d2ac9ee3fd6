from runtime.backends import create_backend
from runtime.backends.self_check import check_backend
from runtime.bundle import Bundle
from runtime.core.options import MatcherOptions


def test_every_pretrained_model_passes_without_an_error(model):
    bundle = Bundle.open(model)
    assert check_backend(create_backend(bundle, MatcherOptions(backend="cpu")), bundle) is None
