"""What the races share: their cases and data, the contenders' processes, and the results."""
