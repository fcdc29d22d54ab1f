"""Model-agnostic meta-learning."""
