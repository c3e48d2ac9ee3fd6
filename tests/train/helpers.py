"""Runs of a few steps on small views, and access to their files."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from train.checkpoint import CHECKPOINT_FILE, Checkpoint
from train.cli import main
from train.trainer import LOG_FILE

COMMON_SETTINGS = {"batch": 24, "width": 80, "height": 64}
MODEL_SETTINGS = {
    "rfnet": {"view_pairs": 1, "batch": 8, "width": 64},
    "vggdet": {"view_pairs": 1, "detector_batch": 16},
    "spectral": {"verifier_batch": 16},
}


def get_small_settings(model_name):
    return COMMON_SETTINGS | MODEL_SETTINGS.get(model_name, {})


def create_arguments(model_name, data_directories, run_directory, *extra_arguments):
    """`extra_arguments` directly follow `--set`, so they may start with more settings."""
    settings = [f"{key}={value}" for key, value in get_small_settings(model_name).items()]
    arguments = [model_name, "--data", *data_directories, "--out", run_directory, "--set", *settings, *extra_arguments]
    return list(map(str, arguments))


def run_command(*arguments):
    return main(create_arguments(*arguments))


def load_parameters(source):
    return torch.cat([parameter.flatten() for parameter in Checkpoint.open(source).create_model().parameters()])


def read_log(run_directory):
    return [json.loads(line) for line in (run_directory / LOG_FILE).read_text().splitlines()]


def read_header(run_directory):
    with safe_open(run_directory / CHECKPOINT_FILE, "pt") as file:
        return file.metadata()


def rewrite_checkpoint(run_directory, modify):
    """Call `modify(header, record, tensors)` on the content of the file."""
    header = read_header(run_directory)
    record = json.loads(header["record"])
    tensors = {name: tensor.clone() for name, tensor in load_file(run_directory / CHECKPOINT_FILE).items()}
    modify(header, record, tensors)
    save_file(tensors, run_directory / CHECKPOINT_FILE, header | {"record": json.dumps(record)})
