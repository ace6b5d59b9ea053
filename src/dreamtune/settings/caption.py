"""The options of `caption`."""

from dataclasses import dataclass

from dreamtune.errors import DreamtuneError
from dreamtune.settings.groups import DATA, HARDWARE, MODEL, OUTPUT
from dreamtune.settings.options import option
from dreamtune.settings.shared import HardwareSettings


@dataclass(frozen=True, kw_only=True)
class CaptionSettings(HardwareSettings):
    data: str = option("", DATA, "A folder of images.")
    model: str = option("Salesforce/blip-image-captioning-base", MODEL, "An image-to-text model: a Hub id or folder.")
    instruction: str | None = option(None, MODEL, "What to ask a chat model. Default: for one short sentence.")
    caption_extension: str | None = option(None, DATA, "Side-cars of this kind count as captions too.")
    prefix: str = option("", OUTPUT, 'Words to put before each caption, such as "sks dog,".')
    max_tokens: int = option(60, OUTPUT, "The longest caption that the model may write.", least=1)
    batch_size: int = option(8, HARDWARE, "Images at once.", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise DreamtuneError("Say what to caption: dreamtune caption FOLDER")
