"""What the rest of dreamtune knows of any model."""

from dreamtune.models.sd.sd import StableDiffusion

Model = StableDiffusion
