"""Reading frames from videos, cameras, directories and ROS bags, and writing videos."""

from runtime.video.encoding import open_video_writer
from runtime.video.frames import Frames

__all__ = ["Frames", "open_video_writer"]
