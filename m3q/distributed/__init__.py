"""Several processes on one job, through torch.distributed."""
