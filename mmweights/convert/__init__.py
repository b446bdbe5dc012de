"""Convert between checkpoints, files from torch.save and safetensors. See job.py."""
