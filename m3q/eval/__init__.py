"""What a checkpoint lost against its reference."""
