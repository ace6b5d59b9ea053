"""The shortest command of each replaced tool, and the files that the commands name."""

import shlex
import shutil
from pathlib import Path

from dreamtune.dropin.translation import translate

YAML = (Path(__file__).parents[1] / "finetune.yaml").as_posix()
MODEL = "--pretrained_model_name_or_path=miniature"
SUBJECT = f"{MODEL} --instance_data_dir=photos --instance_prompt=sks"
DB = f"train_dreambooth.py {SUBJECT}"
TL = f"train_text_to_image_lora.py {MODEL} --train_data_dir=photos"
KOHYA = f"train_network.py {MODEL} --train_data_dir=img --output_dir=out"
PINKNEY = f"main.py -t --finetune_from miniature data.params.train.params.name=photos -b '{YAML}'"


def write_datasets(photos):
    """Captions the five images, and copies them into a folder of kohya's."""
    for number in range(5):
        (photos / f"{number}.txt").write_text("a caption")
    shutil.copytree(photos, "img/3_sks dog")


def old(command):
    return translate(shlex.split(command))
