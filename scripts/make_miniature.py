"""Pretrain a miniature text-to-image model, for `dreamtune demo` and the tests to fine-tune.

    python scripts/make_miniature.py sd OUT       about 40 minutes on two cores
    python scripts/make_miniature.py klein OUT    about 15 minutes on one; it takes the packaged SD miniature's VAE

Writes a diffusers pipeline folder, and OUT.png with an image for each of a set of captions.
"""

import argparse
from pathlib import Path

import torch
from miniatures.klein import make_klein
from miniatures.sd import make_sd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=["sd", "klein"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, help="of the UNet (12000) or the transformer (8000)")
    parser.add_argument("--vae-steps", type=int, default=12_000, help="for sd only")
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.family == "sd":
        make_sd(args.out, args.steps or 12_000, args.vae_steps)
    else:
        make_klein(args.out, args.steps or 8000)


if __name__ == "__main__":
    main()
