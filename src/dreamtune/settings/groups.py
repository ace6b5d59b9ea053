"""The headings under which `--help`, the reference page and the web page list the options."""

DATA = "Data"
MODEL = "Model"
ADAPTER = "Adapter and token"
GENERATION = "Generated images"
LENGTH = "Length and batch"
PRIOR = "Prior preservation"
CAPTIONS = "Captions"
OPTIMIZER = "Optimizer"
LOSS = "Loss"
OUTPUT = "Output"
PREVIEWS = "Previews"
FRAMING = "Size and crop"
SELECTION = "Choosing images and captions"
HARDWARE = "Hardware"

# In the order in which they are shown.
GROUPS = (
    DATA,
    MODEL,
    ADAPTER,
    GENERATION,
    LENGTH,
    PRIOR,
    CAPTIONS,
    OPTIMIZER,
    LOSS,
    OUTPUT,
    PREVIEWS,
    FRAMING,
    SELECTION,
    HARDWARE,
)
