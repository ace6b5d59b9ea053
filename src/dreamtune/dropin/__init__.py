"""The commands of other trainers, each translated into settings and a layout. None has training code."""
