"""Reads LeRobot datasets: v2.0 and v2.1 with files per episode, and v3.0 with shared files."""

from t2r.episodes.lerobot.reader import LeRobotReader

__all__ = ["LeRobotReader"]
