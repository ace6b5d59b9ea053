"""The flow families' published base models. Their sizes count two bytes a weight, and four for Z-Image Turbo's own."""

from dreamtune.models.family import NamedBase

KLEIN = (
    NamedBase(
        "klein-4b",
        "black-forest-labs/FLUX.2-klein-base-4B",
        "FLUX.2 klein 4B",
        "Small, and edits",
        1024,
        download_gb=16,
        licence="Apache 2.0",
    ),
    NamedBase(
        "klein-9b",
        "black-forest-labs/FLUX.2-klein-base-9B",
        "FLUX.2 klein 9B",
        "Finer, and edits",
        1024,
        download_gb=35,
        licence="FLUX, non-commercial",
        gated=True,
    ),
)
Z_IMAGE = (
    NamedBase("z-image", "Tongyi-MAI/Z-Image", "Z-Image", "Good at photos", 1024, download_gb=21, licence="Apache 2.0"),
    NamedBase(
        "z-image-turbo",
        "Tongyi-MAI/Z-Image-Turbo",
        "Z-Image Turbo",
        "Generates in 8 steps",
        1024,
        download_gb=33,
        distilled=True,
        licence="Apache 2.0",
    ),
)
ANIMA = (
    NamedBase(
        "anima",
        "circlestone-labs/Anima-Base-v1.0-Diffusers",
        "Anima",
        "Small, for anime",
        1024,
        download_gb=6,
        licence="CircleStone, non-commercial",
    ),
)
QWEN_IMAGE_21 = (
    NamedBase(
        "qwen-image-2.1",
        "Qwen/Qwen-Image-2.1",
        "Qwen-Image 2.1",
        "New, and edits",
        1024,
        download_gb=32,
        licence="Qwen, research only",
    ),
)
FLUX3 = (
    NamedBase(
        "flux3-klein",
        "black-forest-labs/flux-3-image-klein-base",
        "FLUX.3 klein",
        "New, and edits",
        1024,
        download_gb=20,
        licence="FLUX Kommunity",
        gated=True,
    ),
)
FLUX1 = (
    NamedBase(
        "flux1",
        "black-forest-labs/FLUX.1-dev",
        "FLUX.1 dev",
        "Large, and widely used",
        1024,
        download_gb=34,
        licence="FLUX, non-commercial",
        gated=True,
    ),
)
SD35 = (
    NamedBase(
        "sd35",
        "stabilityai/stable-diffusion-3.5-medium",
        "SD 3.5 Medium",
        "For small cards",
        1024,
        download_gb=16,
        licence="Stability Community",
        gated=True,
    ),
)
QWEN_IMAGE = (
    NamedBase(
        "qwen-image",
        "Qwen/Qwen-Image",
        "Qwen-Image",
        "Very large, and good at lettering",
        1024,
        download_gb=58,
        licence="Apache 2.0",
    ),
)
QWEN_IMAGE_EDIT = (
    NamedBase(
        "qwen-image-edit",
        "Qwen/Qwen-Image-Edit-2511",
        "Qwen-Image-Edit",
        "Very large, and edits",
        1024,
        download_gb=58,
        licence="Apache 2.0",
    ),
)
KREA2 = (
    NamedBase(
        "krea2",
        "krea/Krea-2-Raw",
        "Krea 2 Raw",
        "Large; its LoRAs also work on Turbo",
        1024,
        download_gb=35,
        licence="Krea 2 Community",
        gated=True,
    ),
)
