"""What a training worker does. Start reading at `loop`."""
