import logging

import torch._dynamo  # noqa: F401 (it configures the logger below)

# pytest adds its handlers to each logger that does not propagate. With a handler, this one serializes every graph.
logging.getLogger("torch.__trace").propagate = True
