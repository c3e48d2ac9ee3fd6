"""Export your own PyTorch patch descriptor as a bundle, check it against PyTorch, and match two images with it.

python examples/custom_descriptor.py OUTPUT_DIRECTORY
"""

import sys

import torch
from torch import nn

import runtime
from export.bundle import export_bundle
from export.custom import create_custom_model
from export.parity import check_parity
from runtime import samples

output_directory = sys.argv[1]

# (N, 1, 16, 16) patches -> (N, 64) descriptors. Use your network and its weights here: these are random.
torch.manual_seed(0)
network = nn.Sequential(
    nn.Conv2d(1, 16, 3, stride=2, padding=1, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(16 * 8 * 8, 64),
)

model = create_custom_model(network, patch_size=16, spacing=2.0)
export_bundle(model, output_directory, name="my-descriptor")

failures = [result for result in check_parity(output_directory, model) if not result.passed]
if failures:
    sys.exit(f"the parity check failed: {failures}")

# Serving needs only the bundle, and no PyTorch.
matches = runtime.Matcher(output_directory).match(samples.LEFT, samples.RIGHT)
print(f"{len(matches)} matches")
