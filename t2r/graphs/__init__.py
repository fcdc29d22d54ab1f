"""Inspection, assertions and Python callbacks for TensorFlow graphs."""
