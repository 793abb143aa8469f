"""The embedded store of episodes: a folder that many processes append to while others read."""

from stepfeed.stores.episode_log.log import EpisodeLog

__all__ = ["EpisodeLog"]
