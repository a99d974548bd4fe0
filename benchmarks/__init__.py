"""The speed targets of the project, a harness that times their steps, and a judge. See docs/targets.md."""
