"""Everything that knows of torch.distributed. It deals in records, and in no live state."""
