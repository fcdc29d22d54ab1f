"""Dataset inspection and plots."""
